#include "engine/conversion/distributed_write.h"

#include "engine/containers/crc32.h"

#include <set>

namespace shardscope {
namespace {

/// A network file system corrupts a page that two machines write, and no page is larger than this.
constexpr Index pageBytes = 64 << 10;

/// Even an empty file takes a page, which gives it an owner.
Index pagesOf(const File& file) {
    return std::max<Index>(1, ceilDiv(file.stamp.size, pageBytes));
}

Index pagesOf(const Plan& plan) {
    Index pages = 0;
    for (const File& file : plan.target().layout.files)
        pages += pagesOf(file);
    return pages;
}

Index firstPageOf(int index, int count, Index pages) {
    return pages / count * index + std::min<Index>(index, pages % count);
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

std::vector<FileSpan> spansOfRank(const Plan& plan, int index, int count) {
    const std::vector<File>& files = plan.target().layout.files;
    const Index pages = pagesOf(plan);
    const Range run{firstPageOf(index, count, pages), firstPageOf(index + 1, count, pages)};
    std::vector<FileSpan> spans;
    Index start = 0;
    for (FileId file = 0; file < std::ssize(files); start += pagesOf(files[file++]))
        if (const Range own = intersect({run.begin - start, run.end - start}, {0, pagesOf(files[file])}); !own.empty())
            spans.push_back({file, {own.begin * pageBytes, std::min(own.end * pageBytes, files[file].stamp.size)}});
    return spans;
}

void createSharedFiles(const Plan& plan, int count, const Location& output) {
    const Index pages = pagesOf(plan);
    std::set<Index> cuts;
    for (int index = 1; index < count; ++index)
        cuts.insert(firstPageOf(index, count, pages));
    Index start = 0;
    for (const File& file : plan.target().layout.files) {
        const auto cut = cuts.upper_bound(start);
        start += pagesOf(file);
        if (cut != cuts.end() && *cut < start)
            output.store().create(locationIn(output, plan, file), file.stamp.size)->close(false);
    }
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

    // A rank whose machine has its own folder of that name has written where nobody will look.
    const std::vector<File>& files = plan.target().layout.files;
    for (const File& file : files)
        if (const Location path = locationIn(output, plan, file); path.open()->stamp().size != file.stamp.size)
            fail("{} does not have the {} bytes that its rank wrote", path.string(), file.stamp.size);
    for (const auto& [file, crcs] : crcsByFile) {
        const std::unique_ptr<OutputStream> stream = output.store().reopen(locationIn(output, plan, files.at(file)));
        writeChecksums(plan, file, *stream, crcs);
        stream->close(sync);
    }
}

} // namespace shardscope
