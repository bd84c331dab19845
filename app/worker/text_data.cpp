#include "app/worker/text_data.h"

#include "app/worker/token_file.h"
#include "engine/support/text.h"
#include "engine/training/state/seeds.h"

namespace shardscope::training {
namespace {

/// A tokenizer takes about a hundred times the memory of its input.
constexpr std::size_t pieceBytes = 256 << 10;

void tokenizeText(const fs::path& text, const fs::path& ids, const Tokenizer& tokenizer, RankReporter& reporter) {
    fs::remove(ids);
    FileHandle output = FileHandle::openToWrite(ids);
    Index written = 0;
    std::string piece;
    const auto flush = [&] {
        const std::vector<Index> tokens = tokenizer.encode(std::exchange(piece, {}), written == 0);
        const std::vector<std::uint32_t> narrow(tokens.begin(), tokens.end());
        output.writeAt(written * 4, std::as_bytes(std::span(narrow)));
        written += std::ssize(narrow);
        reporter.enter("load", 0);
    };
    forEachLine(FileHandle::openToRead(text), [&, number = Index{0}](std::string_view line, Index) mutable {
        ++number;
        if (validUtf8(line) != line)
            refuse("{}, line {}: it is not in UTF-8", text.string(), number);
        // White space at the start of a line may belong to one token with the line's end before it.
        if (piece.size() >= pieceBytes && (piece.size() >= 4 * pieceBytes || trimmed(line.substr(0, 1)).size() == 1))
            flush();
        (piece += line) += '\n';
        return true;
    });
    flush();
    output.close();
}

class ExampleBatches final : public TrainingData {
public:
    ExampleBatches(const RunConfig& config, const Tokenizer& tokenizer)
        : m_config(config), m_tokenizer(tokenizer), m_training(config.data.train), m_trained(m_training.size()) {
        if (config.data.validation.empty())
            m_trained -= std::max<Index>(1, m_trained / 20);
        else
            m_validation.emplace(config.data.validation);
        if (m_trained < 1 || heldOut().empty())
            refuse("the data needs at least one example for training, and one for validation");
    }

    /// The ranks share the work.
    void tryAll(const Communicator& world, RankReporter& reporter) const {
        std::vector<double> counts(3);
        for (const ExampleFile* file : {&m_training, m_validation ? &*m_validation : nullptr})
            for (Index at = world.rank(); file != nullptr && at < file->size(); at += world.size()) {
                Batch row = encode(*file, at);
                ++counts[0];
                counts[1] += cut(row) ? 1 : 0;
                counts[2] += row.learnt() == 0 ? 1 : 0;
                reporter.enter("load", 0);
            }
        counts = world.sum(counts);
        if (counts[2] == counts[0])
            refuse("no example has anything to learn in its first {} tokens; raise data.sequence_length",
                   m_config.data.sequenceLength);
        if (world.rank() == 0 && counts[1] > 0)
            reporter.record(LogEvent{0, Severity::Warning,
                                     fmt::format("{} of {} examples are cut at data.sequence_length, {} tokens, and {} "
                                                 "then have nothing to learn",
                                                 counts[1], counts[0], m_config.data.sequenceLength, counts[2])});
    }

    Batch training(Index first, Index count) const override {
        return batchOf(m_training, first, count, [&](Index at) {
            return shuffled(at % m_trained, m_trained, mixed({m_config.seed, at / m_trained}));
        });
    }

    Index validationSequences() const override { return std::min(m_config.data.validationSequences, heldOut().size()); }

    Batch validation(Index first, Index count) const override {
        return batchOf(m_validation ? *m_validation : m_training, first, count,
                       [&](Index at) { return heldOut().begin + at * heldOut().size() / validationSequences(); });
    }

private:
    Range heldOut() const {
        return m_validation ? Range{0, m_validation->size()} : Range{m_trained, m_training.size()};
    }

    Batch encode(const ExampleFile& file, Index index) const {
        const Example example = file.at(index);
        try {
            Batch row = m_tokenizer.encode(example);
            if (!row.labels.empty())
                row.labels.front() = Batch::ignored;
            return row;
        } catch (const Error& error) {
            refuse("{}: {}", file.placeOf(index), error.what());
        }
    }

    bool cut(Batch& row) const {
        const Index most = m_config.data.sequenceLength + 1;
        if (row.length() <= most)
            return false;
        row.tokens.resize(most);
        row.labels.resize(most);
        return true;
    }

    /// Padding follows each sequence, where a causal model does not see it.
    Batch batchOf(const ExampleFile& file, Index first, Index count, const std::function<Index(Index)>& indexOf) const {
        std::vector<Batch> rows;
        Index length = 2;
        for (Index at = first; at < first + count; ++at) {
            cut(rows.emplace_back(encode(file, indexOf(at))));
            length = std::max(length, rows.back().length());
        }
        Batch batch{count, std::vector<Index>(count * length), std::vector(count * length, Batch::ignored)};
        for (Index at = 0; at < count; ++at) {
            std::ranges::copy(rows[at].tokens, batch.tokens.begin() + at * length);
            std::ranges::copy(rows[at].labels, batch.labels.begin() + at * length);
        }
        return batch;
    }

    const RunConfig& m_config;
    const Tokenizer& m_tokenizer;
    ExampleFile m_training;
    std::optional<ExampleFile> m_validation;
    /// This many examples, from the first on, are trained on.
    Index m_trained;
};

} // namespace

std::unique_ptr<TrainingData> openTextData(const RunConfig& config, const Tokenizer& tokenizer, const fs::path& folder,
                                           const Communicator& world, RankReporter& reporter) {
    if (dataKindOf(config.data.train) == DataKind::Examples) {
        auto examples = std::make_unique<ExampleBatches>(config, tokenizer);
        examples->tryAll(world, reporter);
        return examples;
    }
    RunConfig tokenized = config;
    for (const auto& [path, name] :
         {std::pair(&tokenized.data.train, "train"), {&tokenized.data.validation, "validation"}}) {
        if (path->empty() || dataKindOf(*path) == DataKind::Ids)
            continue;
        const fs::path ids = folder / fmt::format("{}-tokens.bin", name);
        if (world.rank() == 0)
            tokenizeText(*path, ids, tokenizer, reporter);
        *path = ids;
        tokenized.data.tokenBytes = 4;
    }
    world.barrier();
    return std::make_unique<Batches>(tokenized);
}

} // namespace shardscope::training
