// This deals the layers out to the stages. DeepSpeed stores no boundaries: they follow from the run's partition_method.

#include "engine/formats/deepspeed/writer/target_run.h"
#include "engine/support/text.h"

#include <limits>
#include <numeric>

namespace shardscope::deepspeed {
namespace {

constexpr int maxLayers = 10'000;

/// Stage i has the layers from boundary i up to boundary i + 1.
using Boundaries = std::vector<int>;

Boundaries uniformBoundaries(int layers, int stages) {
    Boundaries boundaries{0};
    for (int stage = 0; stage < stages; ++stage)
        boundaries.push_back(boundaries.back() + layers / stages + (stage < layers % stages ? 1 : 0));
    return boundaries;
}

/// Follows DeepSpeed's partition_balanced: each prefix keeps the cut with the least spread, and the latest of equals.
Boundaries balancedBoundaries(const std::vector<Index>& weights, int stages) {
    const auto layers = static_cast<int>(weights.size());
    if (layers <= stages)
        return uniformBoundaries(layers, stages);
    std::vector<double> before(layers + 1);
    std::inclusive_scan(weights.begin(), weights.end(), before.begin() + 1);
    constexpr double infinity = std::numeric_limits<double>::infinity();
    struct Cut {
        double heaviest = infinity;
        double lightest = infinity;
        int lastStart = 0;
    };
    std::vector best(stages + 1, std::vector<Cut>(layers + 1));
    best[0][0].heaviest = 0;
    for (int used = 1; used <= stages; ++used) {
        for (int end = used; end <= layers; ++end) {
            double least = infinity;
            for (int start = 0; start < end; ++start) {
                const Cut& earlier = best[used - 1][start];
                const Cut cut{std::max(earlier.heaviest, before[end] - before[start]),
                              std::min(earlier.lightest, before[end] - before[start]), start};
                if (cut.heaviest - cut.lightest <= least)
                    std::tie(least, best[used][end]) = std::pair(cut.heaviest - cut.lightest, cut);
            }
        }
    }
    Boundaries boundaries(stages + 1, layers);
    for (int stage = stages; stage > 0; --stage)
        boundaries[stage - 1] = best[stage][boundaries[stage]].lastStart;
    return boundaries;
}

Boundaries listedBoundaries(const std::string& text, int layers, int stages) {
    Boundaries boundaries;
    for (std::string& item : split(text, ',')) {
        std::erase_if(item, [](char c) { return c == '[' || c == ']'; });
        const std::optional<Index> boundary = parseIndex(trimmed(item));
        if (!boundary || *boundary > maxLayers)
            refuse("--partition takes uniform, parameters, or the first layer of each stage, such as 0,3,7; not '{}'",
                   text);
        boundaries.push_back(static_cast<int>(*boundary));
    }
    if (boundaries.empty() || boundaries.front() != 0)
        boundaries.insert(boundaries.begin(), 0);
    if (std::ssize(boundaries) == stages)
        boundaries.push_back(layers);
    if (std::ssize(boundaries) != stages + 1 ||
        std::ranges::adjacent_find(boundaries, std::greater_equal()) != boundaries.end() ||
        boundaries.back() < layers - 1)
        refuse("--partition {} does not cut {} into {} that each have some", text, counted(layers, "layer"),
               counted(stages, "stage"));
    boundaries.back() = std::max(boundaries.back(), layers);
    return boundaries;
}

/// What the source tells about the model's list of layers.
struct LayerList {
    std::map<int, std::set<std::string>> keys;
    std::map<int, Index> parameters;
    std::map<std::string, std::set<int>> uses;
    int count = 0;

    /// Gives 1 for each transformer block: a layer with attention, or failing that, one of the commonest kind.
    std::vector<Index> blocks() const {
        const auto hasAttention = [](const std::set<std::string>& names) {
            return std::ranges::any_of(names, [](const std::string& name) {
                return name.find("attention") != std::string::npos || name.find("attn") != std::string::npos;
            });
        };
        std::map<std::set<std::string>, int> kinds;
        for (const auto& [layer, names] : keys)
            ++kinds[names];
        const bool anyAttention =
            std::ranges::any_of(kinds, [&](const auto& kind) { return hasAttention(kind.first); });
        const auto commonest = std::ranges::max_element(
            kinds, {}, [](const auto& kind) { return std::pair(kind.second, kind.first.size()); });
        std::vector<Index> weights(count);
        for (const auto& [layer, names] : keys)
            weights[layer] = (anyAttention ? hasAttention(names) : names == commonest->first) ? 1 : 0;
        return weights;
    }
};

/// Returns the layers that use the tie. `tied.files` is filled in where the source has no layer files.
std::set<int> usesOf(TargetRun& run, const std::string& tie, TiedLayer& tied, int afterLast) {
    if (tied.files.empty()) {
        const int first = run.stageOfLayer.empty() ? 1 : run.stageOfLayer.begin()->first;
        for (int layer = 0; layer < first; ++layer)
            tied.files.insert(layer);
        if (first == 0 || run.tiedLayers.size() > 1)
            refuse("the source has no layer files, and so does not say which layers are the tied layer '{}'", tie);
        if (first > 1)
            run.builder.warn(fmt::format(
                "the source does not say which of the layers 0 to {} is the tied layer '{}', so each gets its file",
                first - 1, tie));
    }
    std::set<int> uses = tied.files;
    std::set<int> stagesWithFile;
    for (const int layer : tied.files)
        stagesWithFile.insert(run.stageOfLayer.contains(layer) ? run.stageOfLayer.at(layer) : 0);
    for (const int stage : tied.stages) {
        const auto first =
            std::ranges::find_if(run.stageOfLayer, [&](const auto& entry) { return entry.second == stage; });
        if (!stagesWithFile.contains(stage))
            uses.insert(stage + 1 == run.source.topology.pp || first == run.stageOfLayer.end() ? afterLast
                                                                                               : first->first);
    }
    // A layer is tied in order to be used twice. The use without a file is the output head.
    const bool hasLaterUse = !run.stageOfLayer.empty() && std::ranges::any_of(run.stageOfLayer, [&](const auto& entry) {
        return entry.first > *uses.begin() && entry.first <= *uses.rbegin() && !tied.files.contains(entry.first);
    });
    if (!hasLaterUse && *uses.rbegin() != afterLast)
        uses.insert(afterLast);
    return uses;
}

LayerList layerListOf(TargetRun& run) {
    LayerList list;
    std::map<std::string, Index> tiedParameters;
    for (const Tensor& tensor : run.source.tensors) {
        if (tensor.kind == TensorKind::Nameless)
            continue;
        const std::optional<LayerName> name = layerNameOf(tensor.name);
        if (!name || name->number >= maxLayers)
            refuse("pipeline stages need a model that DeepSpeed's PipelineModule built, whose names start with the "
                   "number of a layer; {} does not",
                   tensor.name);
        for (const std::string& alias : tensor.aliases)
            if (const std::optional<LayerName> other = layerNameOf(alias);
                !other || other->number != name->number || other->tie != name->tie)
                refuse("{} is tied to {} in another layer, which a pipeline allows only through a TiedLayerSpec",
                       tensor.name, alias);
        const Split* split = run.splitOf(tensor);
        const Index count = run.kindOf(tensor) == TensorKind::Trainable || run.groups.empty()
                                ? elementsOf(split ? split->shapes.front() : tensor.shape)
                                : 0;
        if (name->number) {
            list.keys[*name->number].insert(name->key);
            list.parameters[*name->number] += count;
            run.stageOfLayer.emplace(*name->number, 0);
        } else {
            tiedParameters[name->tie] += count;
            run.tiedLayers[name->tie];
        }
    }
    const int afterLast = run.stageOfLayer.empty() ? 1 : run.stageOfLayer.rbegin()->first + 1;
    if (afterLast > maxLayers)
        refuse("the pipeline has more than {} layers, which is the limit", maxLayers);
    list.count = afterLast;
    for (auto& [tie, tied] : run.tiedLayers) {
        list.uses[tie] = run.expertLayers.empty() ? usesOf(run, tie, tied, afterLast) : std::set{0, afterLast};
        for (const int layer : list.uses[tie]) {
            list.parameters[layer] += tiedParameters[tie];
            list.count = std::max(list.count, layer + 1);
        }
    }
    return list;
}

Boundaries boundariesOf(TargetRun& run, const LayerList& list) {
    const int stages = run.topology.pp;
    const std::string method = lowerCase(run.builder.reshape.partition);
    if (stages > list.count)
        refuse("--pp {} is more than the model's {}", stages, counted(list.count, "layer"));
    if (method == "uniform") {
        run.builder.warn(fmt::format("--partition uniform counts {}; plain functions after the last layer leave no "
                                     "trace, so if the model has any, give the boundaries",
                                     counted(list.count, "layer")));
        return uniformBoundaries(list.count, stages);
    }
    std::vector<Index> weights = list.blocks();
    if (method == "parameters") {
        for (int layer = 0; layer < list.count; ++layer)
            weights[layer] = list.parameters.contains(layer) ? list.parameters.at(layer) : 0;
    } else if (!method.empty()) {
        return listedBoundaries(method, list.count, stages);
    } else if (const Index blocks = std::accumulate(weights.begin(), weights.end(), Index{0});
               stages > std::max<Index>(blocks, 1)) {
        refuse("--pp {} is more than the model's {}; --partition can give other boundaries", stages,
               counted(blocks, "transformer block"));
    }
    return balancedBoundaries(weights, stages);
}

} // namespace

void TargetRun::chooseStages() {
    const bool hasTiedLayers = std::ranges::any_of(
        source.tensors, [](const Tensor& t) { return layerNameOf(t.name) && !layerNameOf(t.name)->number; });
    const bool wasPipeline = source.details ? saved.pipeline : hasTiedLayers;
    pipeline = wasPipeline || topology.pp > 1 || !builder.reshape.partition.empty();
    if (!pipeline)
        return;
    stageOfLayer = saved.stageOfLayer;
    tiedLayers = saved.tiedLayers;
    const LayerList list = layerListOf(*this);
    if (topology.zeroStage > 1 && !universal)
        refuse("DeepSpeed runs pipelines at ZeRO stage 0 or 1 only; give --zero-stage 0 or 1");
    builder.require(fmt::format("pipeline stages: {}", topology.pp));
    if (wasPipeline && topology.pp == source.topology.pp && builder.reshape.partition.empty()) {
        for (auto& [tie, tied] : tiedLayers) {
            for (const int layer : tied.files)
                stageOfLayer.emplace(layer, 0);
            if (tied.stages.empty())
                tied.stages = {0};
        }
        return;
    }
    const Boundaries boundaries = boundariesOf(*this, list);
    const auto stageOf = [&](int layer) {
        return static_cast<int>(std::ranges::upper_bound(boundaries, layer) - boundaries.begin()) - 1;
    };
    for (auto& [tie, tied] : tiedLayers) {
        tied.stages.clear();
        for (const int layer : list.uses.at(tie))
            tied.stages.insert(stageOf(layer));
        for (const int layer : tied.files)
            stageOfLayer.emplace(layer, 0);
    }
    for (auto& [layer, stage] : stageOfLayer)
        stage = stageOf(layer);
    std::vector<std::string> starts;
    for (int stage = 0; stage < topology.pp; ++stage)
        starts.push_back(std::to_string(boundaries[stage]));
    if (topology.pp > 1)
        builder.require(fmt::format("a partition_method whose stages start at the layers {}", join(starts, ", ")));
}

} // namespace shardscope::deepspeed
