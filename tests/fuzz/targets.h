#pragma once

// The fuzzer feeds these targets. test_bad_input replays them with their seeds and with the corpus in tests/data/fuzz.

#include "engine/support/file.h"

#include <vector>

namespace shardscope::fuzz {

struct Target {
    std::string_view name;
    /// This refuses bad input by throwing Error. Any other exception is a fault, as is a broken promise.
    void (*parse)(std::string_view input);
    /// At least one of the seeds is valid input.
    std::vector<std::string> (*seeds)();

    /// The result tells whether the input was accepted.
    bool run(std::string_view input) const;
    /// The corpus in tests/data/fuzz/NAME holds inputs that the fuzzer made, among them each one that found a fault.
    std::vector<std::string> corpus() const;
};

/// These read binary containers and streams.
std::vector<Target> parserTargets();
/// These read what a user types: configs, host files and the values of flags.
std::vector<Target> textTargets();
/// These apply the input to a real checkpoint.
std::vector<Target> checkpointTargets();
std::vector<Target> allTargets();

/// The path is relative to tests/data.
fs::path seedPath(const fs::path& relative);
/// The folder is removed when the process ends.
const fs::path& scratchFolder();
/// The pickle is the entry data.pkl of a file that torch.save wrote.
std::string pickleIn(std::string_view archive);
std::string withPickle(std::string_view archive, std::string_view pickle);
/// A broken promise throws an exception that Target::run() does not catch.
void promise(bool kept, const char* what);

} // namespace shardscope::fuzz
