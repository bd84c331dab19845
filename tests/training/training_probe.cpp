// This program drives the engine as a library, under mpirun, for tests that a run's folder cannot answer.
//
//   training_probe DEVICE replay TRAJECTORY           prints the largest difference from DeepSpeed's trajectory
//   training_probe DEVICE logits MODEL_FOLDER OUT     writes the fp32 logits of the tokens 0, 7, 14, ... to OUT
//   training_probe DEVICE awkward FOLDER              compares stages and resumed runs on an awkward model
//   training_probe DEVICE redistribute FOLDER STAGE   saves FOLDER/before, or resumes that and saves FOLDER/after
//
// DEVICE is cpu, or for GPUs the back end: nccl or mpi.

#include "engine/containers/safetensors_file.h"
#include "engine/runs/config/config_reader.h"
#include "engine/support/text.h"
#include "engine/training/collectives/mpi_transport.h"
#include "engine/training/engine.h"
#include "engine/training/models/language_model.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

using namespace shardscope;
using namespace shardscope::training;

namespace {

struct Trajectory {
    explicit Trajectory(const fs::path& path) {
        const std::unique_ptr<Input> file = Location(path).open();
        const SafetensorsFile header = readSafetensors(ByteSource(*file));
        for (std::size_t at = 0; at < header.entries.size(); ++at) {
            const at::Tensor values = tensors[header.entries[at].name] = at::empty(header.entries[at].shape);
            file->read(header.records[at].offset, {static_cast<std::byte*>(values.data_ptr()), values.nbytes()});
        }
        for (const auto& [key, text] : header.metadata)
            if (key == "settings")
                settings = parseJson(text, path.string());
    }

    std::map<std::string, at::Tensor> tensors;
    Json settings;
};

RunConfig configured(Json document, const Cluster& cluster) {
    document.set("data", Json::Object{{"train", "unused.npy"}});
    document.set("steps", 100);
    document.set("train_micro_batch_size_per_gpu", 1);
    CheckedConfig checked = checkConfig(document, cluster.world().size());
    refuseErrors(checked.findings);
    return std::move(checked.config);
}

/// A NaN counts as infinitely far.
double distance(const at::Tensor& got, const at::Tensor& wanted) {
    const double infinity = std::numeric_limits<double>::infinity();
    return got.detach().cpu().sub(wanted.cpu()).abs().nan_to_num(infinity, infinity).max().item<double>();
}

void printLargest(const Cluster& cluster, const std::string& label, double own) {
    std::vector<double> all(cluster.world().size());
    all[cluster.world().rank()] = own;
    all = cluster.world().sum(all);
    if (cluster.world().rank() == 0)
        fmt::print("{} {:.3e}\n", label, std::ranges::max(all));
}

void replay(const Cluster& cluster, const fs::path& path) {
    const Trajectory wanted(path);
    const std::string type = split(path.filename().string(), '-').front();
    RunConfig config = configured(Json::Object{{"model", Json::Object{{"model_type", "gpt2"}}},
                                               {"optimizer", Json::Object{{"type", type}, {"params", wanted.settings}}},
                                               {"gradient_clipping", 0}},
                                  cluster);
    const auto kept = wanted.tensors.at("masked.mask").sum().item<Index>();
    config.optimizer.groups = {{{{"masked"}}}};
    config.optimizer.masks = {{{{"masked"}}, std::pair(kept, wanted.tensors.at("masked.mask").numel())}};
    config.optimizer.autoMask = false;
    ModelParts model;
    for (const std::string name : {"dense", "masked"})
        model.parameters.push_back({name, wanted.tensors.at(name + ".initial").clone().requires_grad_()});
    Engine engine(model, config, cluster);

    const int rank = cluster.world().rank();
    double largest = 0;
    for (Index step = 0; step < wanted.tensors.at("dense.grads").size(0); ++step) {
        const auto at = [&](const std::string& name) {
            return wanted.tensors.at(name)[step][rank].to(cluster.device());
        };
        engine.accumulate([&] {
            return model.parameters[0]
                .tensor.dot(at("dense.grads"))
                .add(model.parameters[1].tensor.dot(at("masked.grads")));
        });
        engine.step(step % 2 == 0);
        for (const Parameter& parameter : engine.state().parameters)
            largest = std::max({largest, distance(parameter.tensor, at(parameter.name + ".weights")),
                                distance(parameter.in(parameter.group->expAvg), at(parameter.name + ".exp_avg")),
                                distance(parameter.in(parameter.group->expAvgSq), at(parameter.name + ".exp_avg_sq"))});
    }
    for (const auto& [name, error] : engine.optimizer().extraState().local)
        if (const std::vector<std::string> words = split(name, '.'); wanted.tensors.contains(words[1] + '.' + words[0]))
            largest = std::max(largest, distance(error, wanted.tensors.at(words[1] + '.' + words[0])[rank]));
    printLargest(cluster, type, largest);
}

void writeLogits(const Cluster& cluster, const fs::path& folder, const fs::path& out) {
    const RunConfig config = configured(Json::Object{{"model", folder.string()}}, cluster);
    LanguageModel model(config, cluster);
    Engine engine(model.module(), config, cluster, [](const std::string&, at::IntArrayRef) { return at::Tensor(); });
    engine.loadWeights(folder);
    model.setTraining(false);
    const at::Tensor tokens = at::arange(16, cluster.device()).to(at::kLong).mul(7).remainder(config.model.vocabulary);
    const at::Tensor logits = engine.evaluate([&] { return model.logits(tokens.view({1, -1})); }).cpu();
    replaceFile(out, {static_cast<const char*>(logits.data_ptr()), logits.nbytes()});
}

/// The model has parameters with no elements or one, a tie, a frozen one, an unused one and one that only rank 0 uses.
/// Its gradients do not depend on how they are summed.
struct AwkwardModel {
    explicit AwkwardModel(const Cluster& cluster) : rank(cluster.world().rank()) {
        const std::pair<const char*, Index> sizes[] = {{"empty", 0},  {"single", 1}, {"matrix", 77},
                                                       {"unused", 5}, {"rare", 9},   {"frozen", 4}};
        for (const auto& [name, size] : sizes) // The ranks start apart, and rank 0 wins.
            parts.parameters.push_back(
                {name, at::arange(size).add(rank + 1).sin().requires_grad_(name != sizes[5].first)});
        parts.parameters.push_back({"tied", parts.parameters[2].tensor});
        parts.buffers.push_back({"seen", at::arange(3).add(16'777'217 + rank)});
    }

    at::Tensor loss(Index step) const {
        const auto term = [&](std::size_t index) {
            return parts.parameters[index].tensor.mul(1 + rank).add(step).cos().sum();
        };
        const at::Tensor common = term(0).add(term(1)).add(term(2)).add(term(6).mul(term(5)));
        return rank == 0 ? common.add(term(4)) : common;
    }

    at::Tensor values() const {
        std::vector<at::Tensor> all{parts.buffers.front().tensor.sub(16'777'217).to(at::kFloat)};
        for (const NamedTensor& parameter : parts.parameters)
            all.push_back(parameter.tensor);
        return at::cat(all);
    }

    ModelParts parts;
    int rank;
};

RunConfig awkwardConfig(OptimizerKind kind, int stage) {
    RunConfig config;
    config.batch.accumulation = 2;
    config.gradientClipping = 1;
    config.optimizer = {.kind = kind, .learningRate = 0.01, .weightDecay = 0.1, .freezeStep = 4, .varFreezeStep = 3};
    config.optimizer.localStepScaler = 1;
    config.optimizer.groups = {{.parameters = {{"single", "rare"}}, .weightDecay = 0}};
    config.zero = {.stage = stage, .reduceBucketSize = 6, .subGroupSize = 20};
    return config;
}

void trainAwkward(Engine& engine, const AwkwardModel& model, Index until) {
    while (engine.counters().steps < until) {
        for (Index micro = 0; micro < 2; ++micro)
            engine.accumulate([&] { return model.loss(2 * engine.counters().steps + micro); });
        engine.step(true);
    }
}

/// For each optimizer and stage, this prints the distance from stage 0, and that of a resumed run from an unbroken one.
void compareAwkward(const Cluster& cluster, const fs::path& folder) {
    using enum OptimizerKind;
    for (const auto& [kind, lastStage] :
         {std::pair(AdamW, 3), {Lamb, 3}, {OneBitAdam, 1}, {OneBitLamb, 0}, {ZeroOneAdam, 0}}) {
        at::Tensor atStageZero;
        for (int stage = 0; stage <= lastStage; ++stage) {
            const std::string label = fmt::format("{}-{}", nameOf(kind), stage);
            at::Tensor ends[2];
            for (const bool resumed : {false, true}) {
                const AwkwardModel model(cluster);
                Engine engine(model.parts, awkwardConfig(kind, stage), cluster);
                if (resumed) {
                    engine.resume(folder / label);
                } else {
                    trainAwkward(engine, model, 6);
                    engine.save(folder / label);
                }
                trainAwkward(engine, model, 10);
                ends[resumed] = engine.evaluate([&] { return model.values(); });
            }
            atStageZero = stage == 0 ? ends[0] : atStageZero;
            printLargest(cluster, label + ".resumed", distance(ends[1], ends[0]));
            if (kind != OneBitAdam) // its servers' chunks differ by stage
                printLargest(cluster, label + ".stage", distance(ends[0], atStageZero));
        }
    }
}

void redistribute(const Cluster& cluster, const fs::path& folder, int stage) {
    const AwkwardModel model(cluster);
    const bool resumes = fs::exists(folder / "before/latest");
    Engine engine(model.parts, awkwardConfig(OptimizerKind::OneBitAdam, stage), cluster);
    if (resumes)
        engine.resume(folder / "before");
    trainAwkward(engine, model, 8);
    engine.save(folder / (resumes ? "after" : "before"));
}

} // namespace

int main(int argc, char** argv) {
    const std::vector<std::string> words(argv + 1, argv + argc);
    try {
        RunConfig job;
        job.device = words.at(0) == "cpu" ? DeviceChoice::Cpu : DeviceChoice::Cuda;
        job.backend = words[0] == "nccl" ? CommBackend::Nccl : CommBackend::Mpi;
        const Cluster cluster(job);
        if (words.at(1) == "replay")
            replay(cluster, words.at(2));
        else if (words[1] == "logits")
            writeLogits(cluster, words.at(2), words.at(3));
        else if (words[1] == "awkward")
            compareAwkward(cluster, words.at(2));
        else
            redistribute(cluster, words.at(2), std::stoi(words.at(3)));
    } catch (const std::exception& error) {
        fmt::print(stderr, "{}\n", error.what());
        abortMpi(1);
    }
}
