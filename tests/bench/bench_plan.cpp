// `bench_plan STAGE` plans a Llama of 405B parameters from 1,024 ranks to 768, from metadata alone.
// `bench_plan FORMAT RANKS` plans it from ZeRO-3 on that many ranks into the format under --memory 4G, and prints the
// memory that the conversion says it needs. `bench_plan FOLDER` plans a model's way back from the layout that it would
// have under Megatron, and prints the seconds.

#include "engine/conversion/budget.h"
#include "engine/conversion/planning.h"
#include "engine/formats/open.h"
#include "engine/formats/registry.h"
#include "engine/support/text.h"

#include <chrono>

using namespace shardscope;

namespace {

Layout llama405b() {
    constexpr Index width = 16'384;
    constexpr Index hidden = 53'248;
    constexpr Index vocabulary = 128'256;
    Layout model{.format = "safetensors", .files = {{.name = "model"}}};
    ParameterGroup& group = model.state.groups.emplace_back(ParameterGroup{py::makeDict({{"lr", 1e-4}}), {}, 1});
    const auto add = [&](const std::string& name, const Shape& shape) {
        group.members.push_back(model.tensors.size());
        Tensor& tensor = model.tensors.emplace_back(
            Tensor{.name = name + ".weight", .kind = TensorKind::Trainable, .shape = shape, .group = 0});
        for (const std::string_view name : {role::weight, role::master, role::expAvg, role::expAvgSq})
            tensor.content(name, name == role::weight ? DType::BF16 : DType::F32).replicas = {
                {{fullSlice(shape), Placement::single(elementsOf(shape), {})}}};
    };
    add("embed_tokens", {vocabulary, width});
    for (int layer = 0; layer < 126; ++layer)
        for (const auto& [name, shape] : {std::pair("q_proj", Shape{width, width}),
                                          {"k_proj", {1024, width}},
                                          {"v_proj", {1024, width}},
                                          {"o_proj", {width, width}},
                                          {"gate_proj", {hidden, width}},
                                          {"up_proj", {hidden, width}},
                                          {"down_proj", {width, hidden}},
                                          {"input_norm", {width}},
                                          {"attention_norm", {width}}})
            add(fmt::format("layers.{}.{}", layer, name), shape);
    add("norm", {width});
    add("lm_head", {vocabulary, width});
    return model;
}

double secondsToPlanFromMegatron(const fs::path& folder) {
    const auto there = planConversion({.reshape = ReshapeRequest{.format = "megatron", .pp = 16, .ep = 64}},
                                      std::make_shared<const Layout>(openCheckpoint(folder)));
    Layout saved = there->target().layout;
    saved.mapping.clear();
    saved.model = there->source().model;
    const auto start = std::chrono::steady_clock::now();
    const auto back = planConversion({.merge = MergeRequest{.destination = "model", .dtype = "bf16"}},
                                     std::make_shared<const Layout>(std::move(saved)));
    for (FileId file = 0; file < std::ssize(back->target().layout.files); ++file)
        back->fillsOf(file);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::string memoryToWrite(const std::string& format, int ranks) try {
    ProcessBudget budget({});
    Layout saved = proposeReshape(llama405b(), {.format = "deepspeed", .dp = ranks, .zeroStage = 3}).layout;
    const Layout model = llama405b();
    const TensorsByName known(model);
    saved.state = model.state;
    for (Tensor& tensor : saved.tensors)
        tensor.group = known.find(tensor.name)->group;
    Conversion conversion{.merge = MergeRequest{.destination = format}};
    if (!format.starts_with("model")) {
        conversion = {.reshape = ReshapeRequest{.format = format, .write = {.memory = Index{4} << 30}}};
        if (std::ranges::count(formatNamed(format).options, "dp") > 0)
            conversion.reshape->dp = ranks;
    }
    const auto plan = planConversion(conversion, std::make_shared<const Layout>(std::move(saved)));
    budget.forBuffers(*plan, "output");
    return fmt::format("needs {} for {}", formatBytes(budget.total()),
                       counted(std::ssize(plan->target().layout.files), "file"));
} catch (const Error& error) {
    return error.what();
}

} // namespace

int main(int argc, char** argv) {
    if (argc > 2) {
        fmt::print("{}\n", memoryToWrite(argv[1], std::stoi(argv[2])));
        return 0;
    }
    if (argc > 1 && !parseIndex(argv[1])) {
        fmt::print("{}\n", secondsToPlanFromMegatron(argv[1]));
        return 0;
    }
    const int stage = argc > 1 ? std::stoi(argv[1]) : 3;
    const auto source = std::make_shared<const Layout>(
        proposeReshape(llama405b(), {.format = "deepspeed", .dp = 1024, .zeroStage = stage}).layout);
    const Plan plan(source, proposeReshape(*source, {.format = "deepspeed", .dp = 768}));
    Index fills = 0;
    for (FileId file = 0; file < std::ssize(plan.target().layout.files); ++file)
        fills += std::ssize(plan.fillsOf(file));
    fmt::print("{} in {}, {}, {}\n", formatBytes(plan.outputBytes()),
               counted(std::ssize(plan.target().layout.files), "file"), counted(fills, "run"),
               counted(std::ssize(plan.flows()), "rank-to-rank flow"));
}
