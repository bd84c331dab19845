#include "engine/service/installation.h"

#include "engine/formats/registry.h"
#include "engine/storage/s3/object_store.h"
#include "engine/support/portable_copy.h"
#include "engine/support/process.h"
#include "engine/support/text.h"
#include "kernels/instruction_sets.h"

namespace shardscope {
namespace {

using namespace std::chrono_literals;

std::string describeFormats(bool written) {
    std::vector<std::string> names;
    for (const Format& format : formats())
        if (!written || format.write != nullptr)
            names.emplace_back(format.name);
    return join(names, ", ");
}

std::vector<std::string> describeTraining() {
    const std::optional<fs::path> worker = findSiblingProgram("shardscope-worker");
    if (!worker)
        return {"training: not installed (package shardscope-training)"};
    const CapturedOutput answer = runAndCapture({.arguments = {*worker, "--version"}}, 120s);
    if (!answer.succeeded())
        return {fmt::format("training: {}, which does not start: {}", worker->string(), trimmed(answer.text))};
    std::vector<std::string> lines = split(trimmed(answer.text), '\n');
    lines[0] = fmt::format("training: {} ({})", worker->string(), lines[0]);
    return lines;
}

} // namespace

std::string describeInstallation() {
    const std::optional<fs::path> window = findSiblingProgram("shardscope-gui");
    return join({fmt::format("shardscope {}", programVersion()),
                 fmt::format("program: {}{}", executablePath().string(), runsFromPortableCopy() ? " (portable)" : ""),
                 "reads: " + describeFormats(false), "writes: " + describeFormats(true),
                 "object stores: " + s3::loadModule().value_or("s3://"),
                 "CPU kernels: " + kernels::describeInstructionSets(),
                 "window: " + (window ? window->string() : "not installed (package shardscope-gui)"),
                 join(describeTraining(), "\n")},
                "\n");
}

} // namespace shardscope
