#include "app/worker/token_file.h"
#include "engine/analysis/values/quantity.h"
#include "engine/runs/config/config_document.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/config/prediction.h"
#include "engine/runs/launchers/mpirun.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/support/json_edit.h"
#include "engine/support/text.h"
#include "tests/fuzz/targets.h"

#include <array>
#include <fstream>

namespace shardscope::fuzz {
namespace {

std::vector<std::string> configSeeds() {
    std::vector<std::string> seeds;
    for (const fs::directory_entry& entry : fs::directory_iterator(seedPath("../../resources/examples")))
        if (entry.path().extension() == ".json")
            seeds.push_back(readFile(entry.path()));
    return seeds;
}

void checkRunConfig(std::string_view input) {
    std::vector<Finding> findings;
    const CheckedConfig checked = checkConfig(parseConfig(input, "config", scratchFolder(), findings), 2);
    if (std::ranges::none_of(checked.findings, spoilsConfig))
        predict(checked.config);
    refuseErrors(checked.findings);
}

void editConfig(std::string_view input) {
    for (const char* key : {"steps", "optimizer.params.lr", "a.b"}) {
        for (const Json& value : {Json(), Json("// \"}")}) {
            const std::string edited = withConfigValue(std::string(input), key, value);
            try {
                promise(configValue(parseJson(edited, "edited"), key) == value, "the key has its new value");
            } catch (const Error&) {
                promise(false, "an edited config is still JSON");
            }
        }
    }
}

fs::path fileWith(std::string_view content, std::string_view name) {
    fs::path file = scratchFolder() / name;
    std::ofstream(file, std::ios::binary) << content;
    return file;
}

void readHosts(std::string_view input) {
    for (const HostSlots& host : readHostfile(fileWith(input, "hosts")))
        promise(host.ranks > 0 && !host.host.starts_with('-'),
                "a host has slots, and ssh cannot take it for an option");
}

void readTokens(std::string_view input) {
    const training::TokenFile file(fileWith(input, "ids.npy"), 2, 1000);
    promise(file.size() >= 0 && file.size() <= std::ssize(input), "the tokens lie inside the file");
    std::vector<Index> ids(file.size());
    file.read(0, ids);
}

void readSlice(std::string_view input) {
    const Shape shape{7, 0, 1, 300};
    const Box box = parseSlice(input, shape);
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
        promise(box.offset[axis] >= 0 && box.size[axis] >= 0 && box.offset[axis] + box.size[axis] <= shape[axis],
                "a slice lies inside its tensor");
}

void readAssignment(std::string_view input) {
    Json config = Json::Object{{"steps", 3}, {"model", Json::Object{{"n_layer", 2}}}};
    applyAssignment(config, input, scratchFolder());
}

void escapeText(std::string_view input) {
    promise(printable(input).find_first_of("\x1b\n\r") == std::string::npos, "no control character is printed");
    promise(validUtf8(validUtf8(input)) == validUtf8(input), "repaired text needs no more repair");
    promise(!naturalLess(input, input), "no name sorts before itself");
    readComplaint(input);
}

/// Each of these parsers is too small for a target of its own, so an input's first byte chooses among them.
const std::array<std::pair<void (*)(std::string_view), std::string_view>, 7> smallParsers{
    {{readSlice, "[-1, :, 0, 2:-4]"},
     {readHosts, "node1 slots=8 # first\r\nuser@node-2.example max_slots=4\nnode1\n"},
     {readTokens, {"\x93NUMPY\1\0\x39\0{'descr': '<u2', 'fortran_order': False, 'shape': (2,), }\1\0\2\0", 71}},
     {readAssignment, R"(model={"pretrained": "folder", "n_layer": null})"},
     {[](std::string_view text) { promise(parseBytes(text) >= 0, "no size is negative"); }, "1.5 GiB"},
     {[](std::string_view text) { srunFor({.time = std::string(text)}, 1); }, "2-12:30:00"},
     {escapeText, "process rank 1 with PID 7 on node \xC3\xA9\x1b exited on signal 9 (Killed)"}}};

void readSmallText(std::string_view input) {
    if (!input.empty())
        smallParsers[static_cast<unsigned char>(input.front()) % smallParsers.size()].first(input.substr(1));
}

std::vector<std::string> smallTextSeeds() {
    std::vector<std::string> seeds;
    for (const auto& [parser, seed] : smallParsers)
        seeds.push_back(static_cast<char>(seeds.size()) + std::string(seed));
    return seeds;
}

} // namespace

std::vector<Target> textTargets() {
    return {{"config", checkRunConfig, configSeeds},
            {"config_editor", editConfig, configSeeds},
            {"small_texts", readSmallText, smallTextSeeds}};
}

} // namespace shardscope::fuzz
