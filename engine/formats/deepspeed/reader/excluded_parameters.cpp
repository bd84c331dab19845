// `exclude_frozen_parameters` leaves part of the model out of a save. Stages 2 and 3 show that it was given. Stages 0
// and 1 do not, so there the gaps in the state dict must tell.

#include "engine/formats/common/quantization.h"
#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <unordered_set>

namespace shardscope::deepspeed {
namespace {

std::string_view parentOf(std::string_view name) {
    const std::size_t dot = name.rfind('.');
    return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

bool isWithin(std::string_view name, std::string_view module) {
    return name.size() > module.size() && name.starts_with(module) && name[module.size()] == '.';
}

/// Tells whether people give this name to a module that has no parameters, or often has none.
bool isUsuallyEmpty(std::string_view path) {
    static const RE2 anywhere("(?i)drop|loss|criteri|metric|lora_embedding|lora_magnitude|deepspeed_moe");
    static const RE2 last(
        R"((?i)(act|relu|[egs]lu|silu|swish|mish|tanh|sigmoid|soft|nonlin|pool|avg|flatten|identity|pad|sampl|shuffle|)"
        R"(fold|resize|reshape|permute|rearrange|squeeze|rotary|rope|alibi|sinus|pos_|position|mask|norm|scal|shortcut|)"
        R"(skip|residual|summary|attention|attn|quant|noise|augment|transform|acc|score|perplexity|f1|_fn|func|)"
        R"((^|\.)(ls|ln|pe|ce|mse|bce))[^.]*(\.\d+)*$)");
    return RE2::PartialMatch(path, anywhere) || RE2::PartialMatch(path, last);
}

/// The state dict's `_metadata` lists every module, each before its children.
std::vector<std::string> modulesWithoutParameters(const ModelRank& rank, const py::Value& modules) {
    std::unordered_set<std::string_view> filled;
    for (const auto& [name, value] : rank.module)
        for (std::string_view path = parentOf(name); !path.empty() && filled.insert(path).second;)
            path = parentOf(path);
    std::vector<std::string> empty;
    std::size_t found = 0;
    const py::Items& items = modules.items();
    for (std::size_t index = 0; index < items.size(); ++index) {
        const std::string& path = items[index].first.string();
        const bool isFilled = filled.contains(path);
        found += isFilled ? 1 : 0;
        if (isFilled || path.empty() || (index + 1 < items.size() && isWithin(items[index + 1].first.string(), path)))
            continue;
        // In a Sequential, nothing tells one frozen layer from an activation.
        const std::string_view parent = parentOf(path);
        const bool isNumbered = parseIndex(path.substr(parent.empty() ? 0 : parent.size() + 1)).has_value();
        if (!(isNumbered && (parent.empty() || filled.contains(parent))) && !isUsuallyEmpty(path))
            empty.push_back(path);
    }
    // A hook that renames the entries makes every module look empty.
    return found == filled.size() ? empty : std::vector<std::string>();
}

/// Names the weights of modules that have nothing left but a bias.
std::vector<std::string> weightsOfLoneBiases(ModelRank& rank) {
    std::vector<std::string> names;
    for (std::size_t index = 0; index < rank.module.size(); ++index) {
        const std::string& name = rank.module[index].first;
        if (!name.ends_with(".bias"))
            continue;
        const std::string_view owner = parentOf(name);
        const bool isAlone = (index == 0 || !isWithin(rank.module[index - 1].first, owner)) &&
                             (index + 1 == rank.module.size() || !isWithin(rank.module[index + 1].first, owner));
        const Tensor* bias = isAlone ? rank.table.find(name) : nullptr;
        if (bias && bias->kind != TensorKind::Buffer && lowerCase(owner).find("bias") == std::string::npos)
            names.push_back(fmt::format("{}.weight", owner));
    }
    return names;
}

/// Names the parameters that the gaps in a rank's state dict show to be missing.
std::vector<std::string> gapsIn(const Reading& reading, ModelRank& rank) {
    // Of a tied parameter, DeepSpeed removes only the first name.
    std::vector<std::string> names;
    if (const py::Value& ties = rank.root["shared_params"]; ties.isMapping() && !reading.details->pipeline)
        for (const auto& [alias, stored] : ties.items())
            if (rank.table.find(alias.string()) && !rank.table.find(stored.string()))
                names.push_back(stored.string());
    if (names.empty() && std::ranges::count(rank.table.all(), TensorKind::Frozen, &Tensor::kind) > 0)
        return {};
    std::ranges::move(weightsOfLoneBiases(rank), std::back_inserter(names));
    if (const py::Value attributes = reading.details->moduleAttributes.value_or(py::Value());
        attributes["_metadata"].isMapping())
        std::ranges::move(modulesWithoutParameters(rank, attributes["_metadata"]), std::back_inserter(names));
    // AutoEP's experts have files of their own, and its router's second name is not read.
    if (const std::optional<AutoEp>& autoEp = reading.details->autoEp)
        std::erase_if(names, [&](const std::string& name) {
            return autoEp->namesExperts(name + ".w1") || autoEp->repeatsRouter(name);
        });
    return names;
}

} // namespace

bool recordsExclusion(const Reading& reading) {
    const py::Value& version = reading.head["ds_version"];
    if (version.isString() && version.string().ends_with("+shardscope"))
        return reading.head[excludesFrozenKey].truth();
    const py::Value* frozen = reading.head.find("frozen_param_shapes");
    return frozen && frozen->isNone() && reading.topology().zeroStage >= 2 && !isOlder(version, {0, 10, 0});
}

void reportExcludedParameters(Reading& reading) {
    const py::Value& version = reading.head["ds_version"];
    const bool isRecorded = recordsExclusion(reading);
    const bool mayBeUnrecorded = reading.topology().zeroStage < 2 && reading.head.find("frozen_param_shapes") &&
                                 version.isString() && !version.string().ends_with("+shardscope") &&
                                 !isOlder(version, {0, 10, 0}) && reading.builder.isIntact(reading.ranks.front().file);
    std::vector<std::string> gaps;
    for (ModelRank& rank : reading.ranks)
        if (rank.tp == 0 && (isRecorded || mayBeUnrecorded))
            reading.blaming(rank.file, [&] { std::ranges::move(gapsIn(reading, rank), std::back_inserter(gaps)); });
    if (!isRecorded && gaps.empty())
        return;
    // Without ZeRO the optimizer names no parameters, but all that are left were trained, except for scales.
    for (ModelRank& rank : reading.ranks)
        for (Tensor& tensor : rank.table.all())
            if (!codesDescribedBy(tensor.name).empty())
                tensor.kind = TensorKind::Buffer;
            else if (tensor.kind == TensorKind::Unknown)
                tensor.kind = TensorKind::Trainable;
    reading.details->lacksFrozen = true;
    reading.details->exclusion = Finding{
        .severity = Severity::Warning,
        .code = std::string(finding::unreadWeights),
        .message = fmt::format(
            "the frozen parameters are not in this checkpoint, which {} saved with exclude_frozen_parameters{}; "
            "`merge --trainable-only` writes the trained part",
            isRecorded ? "was" : "seems to be", gaps.empty() ? "" : ": it holds nothing for " + joinFirst(gaps, 3)),
        .advice = "Give the model that the run started from with --base.",
        .tensors = gaps};
    reading.builder.report(*reading.details->exclusion);
}

} // namespace shardscope::deepspeed
