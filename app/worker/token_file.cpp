#include "app/worker/token_file.h"

#include "engine/containers/byte_source.h"
#include "engine/support/text.h"
#include "engine/training/state/seeds.h"

#include <re2/re2.h>

namespace shardscope::training {

TokenFile::TokenFile(const fs::path& path, int binTokenBytes, Index vocabulary)
    : m_file(std::make_shared<FileHandle>(FileHandle::openToRead(path))), m_vocabulary(vocabulary) {
    const std::string extension = lowerCase(path.extension().string());
    if (extension == ".npy") {
        readNumpyHeader();
        return;
    }
    const Index bytes = m_file->stamp().size;
    if (extension == ".bin") {
        m_width = binTokenBytes;
    } else {
        // A text is trained on as bytes, without its byte-order mark.
        m_offset = bytes >= 3 && m_file->readAt(0, 3) == "\xEF\xBB\xBF" ? 3 : 0;
    }
    m_size = (bytes - m_offset) / m_width;
}

void TokenFile::readNumpyHeader() {
    const Index bytes = m_file->stamp().size;
    const std::string head = m_file->readAt(0, std::min<Index>(bytes, 1 << 16));
    if (head.size() < 12 || !head.starts_with("\x93NUMPY"))
        refuse("{} is no NumPy file", path().string());
    m_offset = head[6] == 1 ? 10 + loadLittle<std::uint16_t>(head, 8) : 12 + Index{loadLittle<std::uint32_t>(head, 8)};
    const std::string header = head.substr(10, m_offset - 10);
    std::string kind;
    std::string shape;
    if (!RE2::PartialMatch(header, R"('descr':\s*'[<|]([iu])([1248])')", &kind, &m_width) ||
        !RE2::PartialMatch(header, R"('shape':\s*\(([\d, ]+)\))", &shape) ||
        !RE2::PartialMatch(header, R"('fortran_order':\s*False)"))
        refuse("{} must hold little-endian integers in C order, as numpy.save(file, ids.astype('uint32')) writes them",
               path().string());
    m_signed = kind == "i";
    m_size = 1;
    for (const std::string& axis : split(shape, ','))
        m_size = checkedMultiply(m_size, parseIndex(trimmed(axis)).value_or(1));
    if (m_size > (bytes - m_offset) / m_width)
        refuse("{} is cut short: it should hold {}", path().string(), counted(m_size, "token"));
}

TokenFile TokenFile::slice(Index begin, Index end) const {
    TokenFile part = *this;
    part.m_offset += begin * m_width;
    part.m_size = end - begin;
    return part;
}

void TokenFile::read(Index begin, std::span<Index> into) const {
    const Index offset = m_offset + begin * m_width;
    const std::string bytes = m_file->readAt(offset, std::ssize(into) * m_width);
    const int unusedBits = 64 - 8 * m_width;
    for (Index at = 0; at < std::ssize(into); ++at) {
        Index id = 0;
        std::memcpy(&id, bytes.data() + at * m_width, m_width);
        into[at] = m_signed ? id << unusedBits >> unusedBits : id;
        if (into[at] < 0 || into[at] >= m_vocabulary)
            refuse("{} holds the token {} at byte {}, and the vocabulary has {}", path().string(), into[at],
                   offset + at * m_width, formatCount(m_vocabulary));
    }
}

Batches::Batches(const RunConfig& config)
    : m_training(config.data.train, config.data.tokenBytes, config.model.vocabulary), m_validation(m_training),
      m_length(config.data.sequenceLength), m_seed(config.seed) {
    if (config.data.validation.empty()) {
        const Index cut = m_training.size() - m_training.size() / 20;
        m_validation = m_training.slice(cut, m_training.size());
        m_training = m_training.slice(0, cut);
    } else {
        m_validation = TokenFile(config.data.validation, config.data.tokenBytes, config.model.vocabulary);
    }
    for (const TokenFile* file : {&m_training, &m_validation})
        if (file->size() <= m_length)
            refuse("{} gives {} for {}, and one sequence needs {}", file->path().string(),
                   counted(file->size(), "token"), file == &m_training ? "training" : "validation", m_length + 1);
    m_validationWindows = std::min(config.data.validationSequences, (m_validation.size() - 1) / m_length);
}

Batch Batches::training(Index first, Index count) const {
    const Index windows = (m_training.size() - 1) / m_length;
    const Index spare = m_training.size() - 1 - windows * m_length;
    std::vector<Index> tokens(count * (m_length + 1));
    for (Index at = 0; at < count; ++at) {
        const std::uint64_t key = mixed({m_seed, (first + at) / windows});
        // The tokens that fill no window shift each epoch's windows, so that they are not always left out.
        const auto shift = static_cast<Index>(key % static_cast<std::uint64_t>(spare + 1));
        m_training.read(shift + shuffled((first + at) % windows, windows, key) * m_length,
                        std::span(tokens).subspan(at * (m_length + 1), m_length + 1));
    }
    return {count, std::move(tokens)};
}

Batch Batches::validation(Index first, Index count) const {
    const Index stride = (m_validation.size() - 1) / m_validationWindows;
    std::vector<Index> tokens(count * (m_length + 1));
    for (Index at = 0; at < count; ++at)
        m_validation.read((first + at) * stride, std::span(tokens).subspan(at * (m_length + 1), m_length + 1));
    return {count, std::move(tokens)};
}

} // namespace shardscope::training
