#pragma once

#include "app/worker/training_data.h"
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

/// Cuts token files into windows of length + 1 tokens.
class Batches final : public TrainingData {
public:
    explicit Batches(const RunConfig& config);

    Batch training(Index first, Index count) const override;
    Index validationSequences() const override { return m_validationWindows; }
    Batch validation(Index first, Index count) const override;

private:
    TokenFile m_training;
    TokenFile m_validation;
    Index m_length;
    Index m_seed;
    Index m_validationWindows;
};

} // namespace shardscope::training
