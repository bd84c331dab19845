#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/values/damage.h"
#include "engine/containers/zip.h"
#include "engine/conversion/edits/apply.h"
#include "engine/conversion/plan.h"
#include "engine/conversion/planning.h"
#include "engine/formats/open.h"
#include "engine/layout/tensor_reader.h"
#include "tests/fuzz/targets.h"

#include <array>
#include <fstream>

namespace shardscope::fuzz {
namespace {

/// A victim is the one file of a checkpoint that the input replaces. Of a zip archive, it replaces the pickle.
struct Victim {
    const char* folder;
    const char* file;
};

constexpr Victim dcpMetadata{"checkpoints/dcp-fsdp2-dp3/checkpoint", ".metadata"};
// An input's first byte chooses among these, so new ones go last.
constexpr std::array torchVictims{
    Victim{"checkpoints/zero2-fp16-dp4/checkpoint/global_step3", "mp_rank_00_model_states.pt"},
    Victim{"checkpoints/zero2-fp16-dp4/checkpoint/global_step3", "zero_pp_rank_0_mp_rank_00_optim_states.pt"},
    Victim{"checkpoints/zero3-bf16-dp3/checkpoint/global_step3", "zero_pp_rank_0_mp_rank_00_model_states.pt"},
    Victim{"checkpoints/zero3-bf16-dp3/checkpoint/global_step3", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"},
    Victim{"checkpoints/onebit-adam-fp16-dp2/checkpoint/global_step12", "mp_rank_00_model_states.pt"},
    Victim{"checkpoints/moe-zero2-bf16-dp4-ep2/checkpoint/global_step3", "mp_rank_00_model_states.pt"},
    Victim{"checkpoints/3d-bf16-tp2-pp2-dp2/checkpoint/global_step3", "mp_rank_00_model_states.pt"},
    Victim{"checkpoints/ort-lamb-mixed-dp4/checkpoint", "ORT_checkpoint.ZeRO.1.3.ort.pt"}};

constexpr std::array sideFileVictims{Victim{"trainers/zero3", "trainer_state.json"},
                                     Victim{"trainers/zero3", "config.json"}, Victim{"trainers/zero3", "latest"},
                                     Victim{"trainers/zero3", "scheduler.pt"}, Victim{"merged", "v1.safetensors"}};

constexpr std::array folderVictims{Victim{"trainers/verl-fsdp2", "model_world_size_2_rank_0.pt"},
                                   Victim{"trainers/verl-fsdp2", "optim_world_size_2_rank_0.pt"},
                                   Victim{"trainers/verl-fsdp2", "extra_state_world_size_2_rank_0.pt"},
                                   Victim{"trainers/verl-fsdp1", "model_world_size_2_rank_0.pt"},
                                   Victim{"trainers/verl-fsdp1", "optim_world_size_2_rank_0.pt"},
                                   Victim{"trainers/lightning", "last.ckpt"},
                                   Victim{"trainers/llama-tp2", "consolidated.00.pth"},
                                   Victim{"trainers/llama-tp2", "params.json"},
                                   Victim{"trainers/nf4", "model.safetensors"},
                                   Victim{"trainers/nf4", "config.json"},
                                   Victim{"trainers/megatron-dist", ".metadata"},
                                   Victim{"trainers/megatron-dist", "run_config.yaml"},
                                   Victim{"trainers/megatron-torch", "mp_rank_00_001/model_optim_rng.pt"},
                                   Victim{"trainers/megatron-torch", "mp_rank_00_000/distrib_optim.pt"}};

/// The result is a folder of links to the checkpoint's files, in which only the victim has other content.
fs::path place(const Victim& victim, std::string_view content) {
    fs::path folder = scratchFolder() / victim.folder / victim.file;
    if (fs::create_directories(folder)) {
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(seedPath(victim.folder))) {
            const fs::path name = entry.path().lexically_relative(seedPath(victim.folder));
            if (entry.is_directory())
                fs::create_directory(folder / name);
            else if (name != victim.file)
                fs::create_symlink(entry.path(), folder / name);
        }
    }
    std::ofstream(folder / victim.file, std::ios::binary) << content;
    return folder;
}

std::string originalOf(const Victim& victim) {
    return readFile(seedPath(victim.folder) / victim.file);
}

/// This opens the checkpoint, reads every value, and plans a merge and a reshape.
void exercise(const Victim& victim, std::string_view content) {
    auto layout = std::make_shared<const Layout>(openCheckpoint(place(victim, content)));
    requireWhole(*layout);
    Task task;
    consultDoctor({{{}}}, [&](const CheckpointRef&) { return layout; }, task);
    try {
        const Conversion merge{.merge = MergeRequest{.destination = "merged", .dtype = "bf16"}};
        planConversion(merge, layout)->fillsOf(0);
    } catch (const Error&) { // NOLINT(bugprone-empty-catch): what cannot be merged may still be reshaped.
    }
    const Plan plan(layout, proposeReshape(*layout, {.dp = 2 * layout->topology.ep}));
    plan.fillsOf(0);
}

void openDcp(std::string_view input) {
    exercise(dcpMetadata, input);
}

template <const auto& Victims>
void openVictim(std::string_view input) {
    if (input.empty())
        return;
    const Victim& victim = Victims[static_cast<unsigned char>(input.front()) % Victims.size()];
    const std::string original = originalOf(victim);
    exercise(victim,
             zip::startsArchive(original) ? withPickle(original, input.substr(1)) : std::string(input.substr(1)));
}

template <const auto& Victims>
std::vector<std::string> victimSeeds() {
    std::vector<std::string> seeds;
    for (const Victim& victim : Victims) {
        const std::string original = originalOf(victim);
        seeds.push_back(static_cast<char>(seeds.size()) +
                        (zip::startsArchive(original) ? pickleIn(original) : original));
    }
    return seeds;
}

const Layout& pipeline() {
    static const Layout layout = openCheckpoint(seedPath("checkpoints/3d-bf16-tp2-pp2-dp2/checkpoint"));
    return layout;
}

void planFor(const Layout& source, const ReshapeRequest& request) {
    Plan(std::make_shared<const Layout>(source), proposeReshape(source, request)).fillsOf(0);
}

void applySplitRules(std::string_view input) {
    // Most inputs are no JSON, and this refuses them before any file is read.
    parseJson(input, "rules");
    Task task;
    const Layout layout = openCheckpoint(pipeline().folder, {.rules = std::string(input)}, task);
    requireWhole(layout);
    planFor(layout, {.source = {.rules = std::string(input)}, .dp = 1, .tp = 4});
}

std::vector<std::string> splitRuleSeeds() {
    std::vector<std::string> seeds{R"({"version": 1, "rules": [
        {"pattern": ".*query_key_value.*", "split": 0, "parts": [1, 1, 1]}, {"pattern": ".*norm.*", "split": "average"},
        {"pattern": ".*embeddings.*", "split": 0, "vocabulary": true}, {"pattern": ".*dense.weight", "split": 1}]})"};
    for (const fs::directory_entry& entry : fs::directory_iterator(seedPath("../../resources/families")))
        seeds.push_back(readFile(entry.path()));
    return seeds;
}

void applyNames(std::string_view input) {
    parseJson(input, "names");
    Task task;
    const fs::path nameless = seedPath("checkpoints/zero0-fp32-dp2/checkpoint");
    planFor(openCheckpoint(nameless, {.names = std::string(input)}, task), {.dp = 3, .zeroStage = 2});
}

std::vector<std::string> nameSeeds() {
    // This checkpoint of the same model records its names.
    const Layout layout = openCheckpoint(seedPath("checkpoints/zero2-bf16-dp3/checkpoint"));
    Json::Array groups;
    for (const ParameterGroup& group : layout.state.groups) {
        Json::Array names;
        for (const auto member : group.members)
            names.emplace_back(layout.tensors[member].name);
        groups.emplace_back(names);
    }
    return {toText(groups), toText(Json::Object{{"groups", groups}}), toText(groups.front())};
}

void applyTargetOption(std::string_view input) {
    const std::string text(input);
    proposeReshape(pipeline(), {.pp = 3, .partition = text});
}

std::vector<std::string> targetOptionSeeds() {
    return {"uniform", "parameters", "[0, 2, 4]"};
}

/// Whatever edits are accepted must also give a plan or a refusal, and values that can be read.
void applyEdits(std::string_view input) {
    static const auto stored =
        std::make_shared<const Layout>(openCheckpoint(seedPath("checkpoints/zero2-bf16-dp3/checkpoint")));
    const CheckpointRef checkpoint{.edits = parseEdits(parseJson(input, "the input")), .inputs = {{"other", "other"}}};
    const auto edited = std::make_shared<const Layout>(
        withEdits(*stored, checkpoint, [](const CheckpointRef&) { return stored; }, stored->format));
    SourceFiles files(*edited);
    TensorReader reader(files);
    std::array<double, 64> values{};
    for (const Tensor& tensor : edited->tensors)
        for (const Content& content : tensor.contents)
            reader.read({tensor, content},
                        Range{std::max<Index>(elementsOf(tensor.shape) - 64, 0), elementsOf(tensor.shape)}, DType::F64,
                        reinterpret_cast<std::byte*>(values.data()));
    planConversion({.reshape = ReshapeRequest{.format = std::string(sameFormat)}}, edited);
}

std::vector<std::string> editSeeds() {
    const Json sample = readJson(seedPath("edits/version-1.json"));
    std::vector seeds{toText(sample)};
    for (const Json& entry : entriesOf(sample))
        seeds.push_back(toText(editsFileOf({entry})));
    return seeds;
}

} // namespace

std::vector<Target> checkpointTargets() {
    return {{"dcp", openDcp, [] { return std::vector{originalOf(dcpMetadata)}; }},
            {"readers", openVictim<torchVictims>, victimSeeds<torchVictims>},
            {"folders", openVictim<folderVictims>, victimSeeds<folderVictims>},
            {"side_files", openVictim<sideFileVictims>, victimSeeds<sideFileVictims>},
            {"rules", applySplitRules, splitRuleSeeds},
            {"names", applyNames, nameSeeds},
            {"edits", applyEdits, editSeeds},
            {"target_options", applyTargetOption, targetOptionSeeds}};
}

} // namespace shardscope::fuzz
