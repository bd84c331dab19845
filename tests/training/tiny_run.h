#pragma once

#include "engine/runs/folder/run_folder.h"
#include "engine/support/text.h"
#include "tests/fixtures/testing.h"
#include "tests/training/saved_values.h"

#include <numeric>

namespace shardscope::testing {

inline constexpr auto baseConfig = R"({
    "model": {"model_type": "gpt2", "n_layer": 2, "n_embd": 18, "n_head": 3, "n_positions": 12, "vocab_size": 131},
    "data": {"train": "text.txt", "sequence_length": 8, "validation_sequences": 7},
    "steps": 12, "train_batch_size": 12, "gradient_accumulation_steps": 2, "diagnostics_interval": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "eps": 1e-6, "weight_decay": 0.1},
                  "param_groups": [{"params": ["*.bias", "*ln_*"], "weight_decay": 0}]},
    "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "warmup_type": "linear"}},
    "zero_optimization": {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 20, "sub_group_size": 900}
})";

using Settings = std::vector<std::string>;

inline Settings operator+(Settings first, const Settings& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

inline Settings stage(int number) {
    return {fmt::format("zero_optimization.stage={}", number)};
}

/// Each run has a temporary folder of its own.
class Run {
public:
    explicit Run(Settings settings) : m_settings(std::move(settings)) {
        std::string text;
        for (int line = 0; line < 300; ++line)
            text += fmt::format("{} times {} is {}.\n", line % 17, line % 13, line % 17 * (line % 13));
        replaceFile(m_scratch / "text.txt", text);
        replaceFile(m_scratch / "config.json", baseConfig);
    }

    Outcome attempt(int ranks, const Settings& flags = {}) const {
        Settings words{"train", m_scratch / "config.json", "--out", folder().path(), "--device", "cpu"};
        for (const std::string& setting : m_settings)
            words = words + Settings{"--set", setting};
        return runShardscope(words + Settings{"--ranks", std::to_string(ranks)} + flags);
    }

    const Run& train(int ranks, const Settings& flags = {}) const {
        if (const Outcome outcome = attempt(ranks, flags); outcome.status != 0)
            fail("{}{}", outcome.output, outcome.errors);
        return *this;
    }

    RunFolder folder() const { return RunFolder(m_scratch / "run"); }
    fs::path checkpoint(int step) const { return folder().checkpoints() / fmt::format("global_step{}", step); }
    SavedValues end() const { return savedValues(folder().checkpoints()); }

    /// The events come from all attempts.
    template <class Body>
    std::vector<Body> events(int rank = 0) const {
        std::vector<Body> found;
        for (int attempt = 1; attempt <= folder().attemptCount(); ++attempt)
            if (fs::exists(folder().eventFile(attempt, rank)))
                for (const Event& event : parseEvents(readFile(folder().eventFile(attempt, rank))).events)
                    if (const auto* body = std::get_if<Body>(&event.body))
                        found.push_back(*body);
        return found;
    }

    SavedValues losses() const {
        SavedValues losses{{"validation", {static_cast<float>(events<ValidationEvent>().back().loss)}}};
        for (const StepEvent& step : events<StepEvent>())
            losses["training"].push_back(static_cast<float>(step.loss.value()));
        return losses;
    }

    /// The result lists the entries of the run's save folder.
    std::string saved() const {
        std::vector<std::string> names;
        for (const fs::directory_entry& entry : fs::directory_iterator(folder().checkpoints()))
            names.push_back(entry.path().filename());
        std::ranges::sort(names, naturalLess);
        return join(names, " ");
    }

    Index parameters() const {
        const std::vector<Index> elements = events<StartEvent>().front().elements;
        return std::accumulate(elements.begin(), elements.end(), Index{0});
    }

private:
    Scratch m_scratch;
    Settings m_settings;
};

} // namespace shardscope::testing
