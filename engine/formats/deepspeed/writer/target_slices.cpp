// This decides which part and which copy of a tensor each model-parallel rank gets.

#include "engine/formats/deepspeed/autotp.h"
#include "engine/formats/deepspeed/writer/target_run.h"
#include "engine/layout/replicas.h"

namespace shardscope::deepspeed {
namespace {

std::ptrdiff_t placeAmong(const std::set<int>& stages, int stage) {
    return std::distance(stages.begin(), stages.find(stage));
}

bool holdsKeys(const std::string& name) {
    return name.find(".k_proj.") != std::string::npos || name.find(".qkv_proj.") != std::string::npos;
}

} // namespace

void TargetRun::cutTensors() {
    m_splits.resize(source.tensors.size());
    const bool isSame = topology.tp == source.topology.tp;
    if (universal || !isSame)
        builder.requireFullTensors();
    const SplitRules rules(source.state.other, source.rules, namedTensorsOf(source));
    rules.checkUserRules();
    if (!isSame)
        rules.checkHeads(topology.tp);
    const std::optional<Index> heads =
        topology.tp > 1 && (!isSame || rules.isAutoTp()) ? keyValueHeadsOf(source) : std::nullopt;
    for (const Tensor& tensor : source.tensors) {
        if (tensor.kind == TensorKind::Nameless || (expertsSpanTensorRanks && expertNameOf(tensor.name)))
            continue;
        Split split = tensor.split ? *tensor.split : rules.ruleFor(tensor).split;
        if (split.kind == SplitKind::Unknown && !tensor.split) {
            if (topology.tp > 1)
                refuseMissingRules(source, source.rules);
            continue;
        }
        const bool isCutAnew = !isSame || split.slices.empty();
        const bool isCut = split.kind == SplitKind::Axis && split.axis < std::ssize(tensor.shape);
        if (isCutAnew && isCut && rules.isAutoTp() && !split.vocabulary) {
            const Widths widths = topology.tp == 1 ? widthsOf(tensor.name, split, {tensor.shape[split.axis]})
                                                   : autoTpWidthsOf(source, tensor, split, heads, topology.tp);
            if (const std::string pattern = rules.ruleFor(tensor).partsPattern; !pattern.empty())
                m_partWidths.emplace_back(pattern, py::fromJson(toJson(widths)));
            split = cutTensor(tensor, split, widths);
        } else if (isCutAnew) {
            if (isCut && heads && *heads % topology.tp != 0 && holdsKeys(tensor.name))
                refuse("--tp {} does not divide the {} key-value heads in config.json, so {} would be cut inside one",
                       topology.tp, *heads, tensor.name);
            const bool isPadded = split.vocabulary && !tensor.shape.empty();
            // Without tensor parallelism, a vocabulary that the source does not pad stays as it is.
            const bool keepsRows = topology.tp == 1 && !tensor.split && !rules.vocabularySize();
            split = cutTensor(tensor, split, topology.tp,
                              !isPadded   ? 0
                              : keepsRows ? tensor.shape.front()
                                          : rules.paddedVocabulary(tensor.shape.front(), topology.tp));
        }
        if (split.vocabulary && split.kind == SplitKind::Axis && split.axis == 0) {
            m_paddedVocabulary = split.shapes.front().front() * topology.tp;
            if (m_paddedVocabulary > tensor.shape.front() && !universal)
                builder.warn(fmt::format("the vocabulary's padding, rows {} to {}, is written as zeros",
                                         tensor.shape.front(), *m_paddedVocabulary - 1));
        }
        m_splits[indexOf(tensor)] = std::make_shared<const Split>(std::move(split));
    }
}

std::optional<std::size_t> TargetRun::stageCopyOf(const Local& local, const Content& values) const {
    const std::optional<LayerName> name =
        pipeline && !universal && values.combine == Combine::First ? layerNameOf(local.tensor->name) : std::nullopt;
    if (!name || !saved.tiedLayers.contains(name->tie))
        return std::nullopt;
    const TiedLayer& before = saved.tiedLayers.at(name->tie);
    const TiedLayer& after = tiedLayers.at(name->tie);
    const auto staysWithItsCopy = [&](int layer) {
        return placeAmong(before.stages, saved.stageOfLayer.at(layer)) ==
               placeAmong(after.stages, stageOfLayer.at(layer));
    };
    const SplitKind kind = local.split ? local.split->kind : SplitKind::Axis;
    const bool keepsTensorRanks = topology.tp == source.topology.tp;
    if (before.stages.size() != after.stages.size() || !std::ranges::all_of(before.files, staysWithItsCopy) ||
        (!keepsTensorRanks && (kind == SplitKind::Average || kind == SplitKind::Sum)))
        return std::nullopt;
    const bool isCopied = keepsTensorRanks && kind != SplitKind::Axis && kind != SplitKind::Unknown;
    const Coordinates holder{0, isCopied ? local.tp : 0,
                             *std::next(before.stages.begin(), placeAmong(after.stages, local.pp))};
    for (std::size_t replica = 0; replica < values.replicas.size(); ++replica)
        if (holderOf(source, values.replicas[replica]) == holder)
            return replica;
    return std::nullopt;
}

} // namespace shardscope::deepspeed
