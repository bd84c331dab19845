#pragma once

// What the fuzzer feeds. test_parsers replays the same targets with their seeds and with every input that once broke
// one.

#include "engine/support/file.h"

#include <vector>

namespace shardscope::fuzz {

struct Target {
    std::string_view name;
    /// May throw Error, which is how bad input is refused. Any other exception is a fault, as is a broken promise.
    void (*parse)(std::string_view input);
    /// Valid inputs, from tests/data.
    std::vector<std::string> (*seeds)();

    /// Whether the input was accepted.
    bool run(std::string_view input) const;
    /// The inputs in tests/data/fuzz/NAME.
    std::vector<std::string> pastFindings() const;
};

std::vector<Target> parserTargets();
/// These put the input into a copy of a real checkpoint, open that and read it.
std::vector<Target> checkpointTargets();

inline std::vector<Target> allTargets() {
    std::vector<Target> targets = parserTargets();
    for (const Target& target : checkpointTargets())
        targets.push_back(target);
    return targets;
}

/// Under tests/data/checkpoints.
fs::path casePath(const fs::path& relative);
/// The entry data.pkl of a file that torch.save wrote.
std::string pickleIn(std::string_view archive);
/// The same file with another pickle.
std::string withPickle(std::string_view archive, std::string_view pickle);
/// Throws what Target::run() does not catch.
void promise(bool kept, const char* what);

} // namespace shardscope::fuzz
