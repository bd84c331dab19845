#include "engine/analysis/values/quantity.h"
#include "engine/containers/crc32.h"
#include "engine/conversion/planning.h"
#include "engine/edits/cast.h"
#include "engine/formats/deepspeed/foreign_files.h"
#include "engine/layout/checksum_audit.h"
#include "engine/layout/prefetch.h"
#include "engine/layout/replicas.h"
#include "engine/models/split_rules.h"
#include "engine/service/serve/server.h"
#include "engine/service/shown_layouts.h"
#include "engine/support/text.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <ranges>

namespace shardscope {
namespace {

/// A file that has a name could be anyone's data, such as the checkpoint itself.
void requireNameless(int descriptor) {
    struct stat status{};
    if (::fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode) || status.st_nlink != 0)
        refuse("descriptor {} is no file without a name", descriptor);
}

std::string stampOfFiles(const Layout& layout) {
    std::uint32_t crc = 0;
    for (const File& file : layout.files) {
        const std::array<Index, 2> stamp{file.stamp.size, file.stamp.modifiedNs};
        crc = crc32Of(std::as_bytes(std::span(stamp)), crc);
    }
    return fmt::format("{:08x}", crc);
}

void readDerived(SourceFiles& files, const Quantity& quantity, const Box& box, Range range, std::byte* out) {
    auto* values = reinterpret_cast<float*>(out);
    for (Box part : boxesOf(range, box.size)) {
        std::ranges::transform(part.offset, box.offset, part.offset.begin(), std::plus());
        QuantityReader(files).read(quantity, part, values);
        values += elementsOf(part.size);
    }
}

void checkRecordsOf(const Plan& plan, Task& task) {
    const Layout& layout = plan.source();
    std::set<std::pair<FileId, std::int32_t>> unique;
    for (const auto& [tensor, content] : plan.inputs())
        for (const Replica& replica : content->replicas)
            for (const Part& part : replica)
                part.placement.forEachPiece(
                    [&](const Piece& piece) { unique.emplace(piece.address.file, piece.address.record); });
    task.begin("Checking CRCs");
    ChecksumAudit audit;
    for (const auto& [file, record] : unique)
        if (layout.files[file].records.at(record).crc)
            audit.include(file, record);
    audit.finish(layout, task);
}

} // namespace

ReadReply handle(const ReadRequest& request, Context& context) {
    requireNameless(request.descriptor);
    const std::shared_ptr<const Layout> layout = shownLayoutOf(context.open(request.checkpoint), KeptScales::All);
    const Tensor& tensor = requireTensor(*layout, request.tensor);
    if (tensor.split && tensor.split->kind == SplitKind::Unknown)
        refuseMissingRules(*layout, layout->rules);
    const Content* stored = request.signal.empty() ? tensor.bestWeights() : tensor.find(request.signal);
    const Quantity quantity =
        stored ? Quantity{.tensor = &tensor, .content = stored} : requireQuantity(*layout, tensor, request.signal);
    const std::optional<DType> dtype = dtypeNamed(request.dtype);
    const DType own = quantity.second ? DType::F32 : quantity.content->dtype;
    if (!dtype || bitsOf(*dtype) < 8 || (*dtype != own && (quantity.second || !canConvert(own, *dtype))))
        refuse("{} is {}, and cannot be read as '{}'", tensor.name, nameOf(own), request.dtype);
    const Box box{request.offset, request.size};
    const Range range{request.begin, request.end};
    const auto fitsAxis = [&](std::size_t axis) {
        return box.offset[axis] >= 0 && box.size[axis] >= 0 && box.size[axis] <= tensor.shape[axis] - box.offset[axis];
    };
    if (box.offset.size() != tensor.shape.size() || box.size.size() != tensor.shape.size() ||
        !std::ranges::all_of(std::views::iota(std::size_t{0}, tensor.shape.size()), fitsAxis) || range.begin < 0 ||
        range.end < range.begin || range.end > elementsOf(box.size) || request.position < 0)
        refuse("{} of shape {} has no such box or range", tensor.name, formatShape(tensor.shape));
    if (bytesOf(*dtype, range.size()) > maxReadBytes)
        refuse("the limit for one read is {}", formatBytes(maxReadBytes));

    SourceFiles files(*layout);
    TensorReader reader(files);
    const Content cast = castTo(*dtype, tensor, *quantity.content);
    const SlicePtr slice = box == fullBox(tensor.shape) ? fullSlice(tensor.shape) : boxSlice(box);
    const Index step = (Index{512} << 10) / bytesOf(*dtype, 1);
    std::vector<std::byte> buffer(bytesOf(*dtype, std::min(step, range.size())));
    const auto partOf = [&](Index number) {
        return intersect(range, {range.begin + number * step, range.begin + (number + 1) * step});
    };
    Prefetch prefetch(files, ceilDiv(range.size(), step), [&](Index number, Scout& scout) {
        scout.read({tensor, *quantity.content}, *slice, partOf(number));
    });
    for (Index number = 0; number < ceilDiv(range.size(), step); ++number) {
        prefetch.reach(number);
        const Range part = partOf(number);
        quantity.second ? readDerived(files, quantity, box, part, buffer.data())
                        : reader.read({tensor, cast}, *slice, part, *dtype, buffer.data());
        const Index bytes = bytesOf(*dtype, part.size());
        if (::pwrite(request.descriptor, buffer.data(), bytes,
                     checkedAdd(request.position, bytesOf(*dtype, part.begin - range.begin))) != bytes)
            fail("cannot hand over the values: {}", std::strerror(errno));
    }
    return {stampOfFiles(*layout)};
}

CheckWeightsReply handle(const CheckWeightsRequest& request, Context& context) {
    const std::shared_ptr<const Layout> layout = context.open(request.checkpoint);
    const std::shared_ptr<const Plan> plan =
        planConversion({.merge = MergeRequest{.source = request.checkpoint, .destination = "weights.pt"}}, layout);
    CheckWeightsReply reply{deepspeed::findForeignFiles(*layout, context.task).findings, plan->target().dropped};
    std::ranges::move(compareReplicas(plan->source(), plan->inputs(), context.task),
                      std::back_inserter(reply.findings));
    checkRecordsOf(*plan, context.task);
    return reply;
}

} // namespace shardscope
