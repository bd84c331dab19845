#pragma once

#include "engine/messages/run_config.h"

#include <memory>

namespace shardscope::training {

/// The token ids in a file: the bytes of a text, or the ids of a `.bin` or `.npy` file. They are read on demand.
class TokenFile {
public:
    TokenFile(const fs::path& path, int binTokenBytes, Index vocabulary);

    const fs::path& path() const { return m_file->path(); }
    Index size() const { return m_size; }
    TokenFile slice(Index begin, Index end) const;
    /// Refuses an id that is not in the vocabulary.
    void read(Index begin, std::span<Index> into) const;

private:
    void readNumpyHeader();

    std::shared_ptr<FileHandle> m_file;
    Index m_vocabulary;
    Index m_offset = 0;
    Index m_size = 0;
    int m_width = 1;
    bool m_signed = false;
};

/// Chooses each step's tokens from the seed and the position alone, so the number of ranks does not matter.
class Batches {
public:
    explicit Batches(const RunConfig& config);

    /// Returns `count` windows of length + 1 tokens, from the run's window number `first` on. Each epoch visits every
    /// window of the training data once, in its own order.
    std::vector<Index> training(Index first, Index count) const;
    /// The windows are spread evenly over the validation data.
    Index validationWindows() const { return m_validationWindows; }
    std::vector<Index> validation(Index first, Index count) const;

private:
    TokenFile m_training;
    TokenFile m_validation;
    Index m_length;
    Index m_seed;
    Index m_validationWindows;
};

} // namespace shardscope::training
