#include "engine/conversion/distributed_write.h"

#include "engine/containers/crc32.h"

namespace shardscope {
namespace {

/// The work is measured in pages, and every store cuts files at multiples of them.
constexpr Index pageBytes = 64 << 10;

/// Even an empty file takes a page, which gives it an owner.
Index pagesOf(const File& file) {
    return std::max<Index>(1, ceilDiv(file.stamp.size, pageBytes));
}

/// Returns the first page of each process, counted through all files, and then the number of pages.
std::vector<Index> cutsOf(const Plan& plan, const SharedStore& store, int count) {
    const std::vector<File>& files = plan.target().layout.files;
    std::vector<Index> starts{0};
    for (const File& file : files)
        starts.push_back(starts.back() + pagesOf(file));
    std::vector<Index> cuts;
    for (int index = 0; index < count; ++index) {
        const Index even = starts.back() / count * index + std::min<Index>(index, starts.back() % count);
        const auto file = static_cast<std::size_t>(std::ranges::upper_bound(starts, even) - starts.begin() - 1);
        if (file == files.size()) {
            cuts.push_back(even);
            continue;
        }
        const Index unitBytes = store.cutUnitOf(files[file].stamp.size, !plan.target().images[file].crcFields.empty());
        const Index unit = std::max<Index>(1, ceilDiv(unitBytes, pageBytes));
        cuts.push_back(std::min(starts[file] + (even - starts[file] + unit / 2) / unit * unit, starts[file + 1]));
    }
    cuts.push_back(starts.back());
    return cuts;
}

} // namespace

std::uint32_t fingerprintOf(const Plan& plan) {
    std::uint32_t crc = 0;
    const auto add = [&crc](std::string_view text) { crc = crc32Of(std::as_bytes(std::span(text)), crc); };
    // The inode is left out, because it differs between the clients of some file systems.
    for (const Layout* layout : {&plan.source(), &plan.target().layout}) {
        for (const File& file : layout->files) {
            add(fmt::format("{} {} {};", file.name, file.stamp.size, file.stamp.modifiedNs / 1'000'000'000));
            for (const Record& record : file.records)
                add(fmt::format("{} {} {};", record.offset, record.bytes, record.crc.value_or(0)));
        }
    }
    for (const FileImage& image : plan.target().images)
        for (const FileImage::Literal& literal : image.literals)
            add(*literal.bytes);
    return crc;
}

std::vector<FileSpan> spansOfRank(const Plan& plan, const SharedStore& store, int index, int count) {
    const std::vector<File>& files = plan.target().layout.files;
    const std::vector<Index> cuts = cutsOf(plan, store, count);
    const Range run{cuts[index], cuts[index + 1]};
    std::vector<FileSpan> spans;
    Index start = 0;
    for (FileId file = 0; file < std::ssize(files); start += pagesOf(files[file++]))
        if (const Range own = intersect({run.begin - start, run.end - start}, {0, pagesOf(files[file])}); !own.empty())
            spans.push_back({file, {own.begin * pageBytes, std::min(own.end * pageBytes, files[file].stamp.size)}});
    return spans;
}

std::vector<SharedFile> sharedFilesOf(const Plan& plan, const SharedStore& store, int count, const Location& output) {
    const std::vector<Index> cuts = cutsOf(plan, store, count);
    std::vector<SharedFile> files;
    Index start = 0;
    for (const File& file : plan.target().layout.files) {
        const Index nextCut = *std::ranges::upper_bound(cuts, start);
        start += pagesOf(file);
        files.push_back({locationIn(output, plan, file), file.stamp.size, nextCut < start});
    }
    return files;
}

void joinResults(const Plan& plan, const std::vector<WriteResult>& results, const Location& output, bool sync,
                 Task& task) {
    ChecksumAudit audit;
    std::map<FileId, std::vector<PartialCrc>> crcsByFile;
    Index bytes = 0;
    for (const WriteResult& result : results) {
        bytes += result.bytes;
        for (const ChecksumAudit::Reading& reading : result.readings)
            audit.adopt(reading);
        for (const WriteResult::CutFile& cut : result.cutFiles)
            std::ranges::copy(cut.crcs, std::back_inserter(crcsByFile[cut.file]));
    }
    if (bytes != plan.outputBytes())
        fail("the ranks wrote {} of {} bytes", bytes, plan.outputBytes());
    SourceFiles(plan.source()).checkUnchanged();
    audit.finish(plan.source(), task);

    const std::vector<File>& files = plan.target().layout.files;
    for (const auto& [file, crcs] : crcsByFile) {
        const std::unique_ptr<OutputStream> stream =
            output.store().reopen(locationIn(output, plan, files.at(file)), files[file].stamp.size);
        writeChecksums(plan, file, *stream, crcs);
        stream->close(sync);
    }
}

} // namespace shardscope
