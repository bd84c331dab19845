#include "engine/checkpoint/target.h"

#include "engine/checkpoint/formats/target_builder.h"
#include "engine/checkpoint/replicas.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

const Format& writerOf(const std::string& name) {
    std::vector<std::string> choices;
    for (const Format& format : formats()) {
        if (format.write && format.name == lowerCase(name))
            return format;
        if (format.write && !format.wholeTensors)
            choices.emplace_back(format.name);
    }
    refuse("the format '{}' cannot be written; give --format with one of: {}", name, join(choices, ", "));
}

void checkDegrees(const TargetOptions& options) {
    const std::pair<const char*, std::optional<Index>> counts[] = {{"--dp", options.dp},
                                                                   {"--tp", options.tp},
                                                                   {"--pp", options.pp},
                                                                   {"--ep", options.ep},
                                                                   {"--sub-group-size", options.subGroupSize},
                                                                   {"--max-group-size", options.maxGroupSize},
                                                                   {"--max-shard-size", options.maxShardSize}};
    for (const auto& [option, count] : counts)
        if (count && *count < 1)
            refuse("{} must be at least 1, not {}", option, *count);
    if (options.zeroStage && (*options.zeroStage < 0 || *options.zeroStage > 3))
        refuse("--zero-stage must be 0, 1, 2 or 3, not {}", *options.zeroStage);
    if (std::max({options.dp, options.tp, options.pp, options.ep}) > maxRanks)
        refuse("the limit is {} ranks", formatCount(maxRanks));
}

/// Compares what the writer placed with what the source has, so that no writer can drop values unnoticed.
void listWhatIsDropped(TargetBuilder& builder, bool keepsOptimizer) {
    std::unordered_map<std::string_view, const Tensor*> placed;
    for (const Tensor& tensor : builder.target.layout.tensors)
        placed.emplace(tensor.name, &tensor);
    std::vector<std::string> nameless;
    std::map<std::string, std::vector<std::string>> droppedByRole;
    for (const Tensor& tensor : builder.source.tensors) {
        const auto found = placed.find(tensor.name);
        const Tensor* kept = found == placed.end() ? nullptr : found->second;
        if (!kept && tensor.kind == TensorKind::Nameless) {
            nameless.push_back(tensor.name);
            continue;
        }
        if (!kept && builder.options.trainableOnly && tensor.kind != TensorKind::Trainable)
            continue;
        for (const Content& content : tensor.contents) {
            const bool isWeights = content.role == role::weight || content.role == role::master;
            if (!(kept && (isWeights ? kept->bestWeights() : kept->find(content.role))) &&
                (isWeights || keepsOptimizer))
                droppedByRole[content.role].push_back(tensor.name);
        }
    }
    for (const auto& [role, names] : droppedByRole) {
        if (role::isCompressionState(role))
            builder.warn(
                "the 1-bit optimizer's error buffers and masks are not kept; DeepSpeed also discards them on loading");
        else
            builder.target.losses.push_back(
                fmt::format("the {} of {}: {}", role, counted(std::ssize(names), "tensor"), joinFirst(names)));
    }
    if (!nameless.empty() && keepsOptimizer)
        builder.target.losses.push_back(
            fmt::format("the optimizer state of {} that the checkpoint does not name; --names can give the names",
                        counted(std::ssize(nameless), "parameter")));
    else if (!nameless.empty() && builder.source.find(nameless.front())->find(role::master))
        builder.warn("the fp32 masters have no names, so the 16-bit weights are written; --names can give the names");
    for (const Finding& finding : builder.source.findings) {
        if (finding.code == finding::unreadWeights && builder.options.trainableOnly && finding.file.empty())
            continue; // frozen or tied parameters, which are not asked for
        if (std::ranges::count(builder.target.layout.findings, finding.message, &Finding::message) > 0)
            continue; // the target records the same gap, so nothing more is lost
        const bool isState = finding.code == finding::unreadState;
        if (finding.code == finding::unreadWeights || finding.code == finding::missingOptimizer ||
            (isState && keepsOptimizer))
            builder.target.losses.push_back(finding.message);
        else if (finding.severity == Severity::Warning && !isState && finding.code != finding::missingRule)
            builder.warn(finding.message);
    }
}

/// A writer keeps a stage's own copy of a tensor by naming it as the origin of a part.
void listDroppedStageCopies(TargetBuilder& builder) {
    const Layout& source = builder.source;
    const auto note = std::ranges::find(source.findings, finding::stageCopies, &Finding::code);
    std::vector<std::string> dropped;
    for (const std::string& name : note == source.findings.end() ? std::vector<std::string>() : note->tensors) {
        const Tensor* tensor = source.find(name);
        const Tensor* kept = builder.target.layout.find(name);
        if (!kept || !kept->bestWeights())
            continue;
        const Content* values = tensor->find(kept->bestWeights()->role);
        values = values ? values : tensor->bestWeights();
        std::set<int> stages;
        for (const Replica& replica : kept->bestWeights()->replicas)
            for (const Part& part : replica)
                stages.insert(holderOf(source, values->replicas.at(part.origin.value_or(0))).pp);
        if (stages.size() < stageCopiesOf(source, *tensor, *tensor->bestWeights()).size())
            dropped.push_back(name);
    }
    if (!dropped.empty())
        builder.target.losses.push_back(fmt::format(
            "the later pipeline stages' own {}, which the tied layer does not tie; only a DeepSpeed pipeline in which "
            "the same uses share a stage keeps them",
            joinFirst(dropped)));
}

} // namespace

Target proposeTarget(const Layout& source, const TargetOptions& options) {
    checkDegrees(options);
    const Format& format = writerOf(options.format.empty() ? source.format : options.format);
    TargetBuilder builder(source, options);
    builder.target.layout.format = format.name;
    builder.target.layout.state.step = source.state.step;
    format.write(builder);
    listWhatIsDropped(builder, !format.wholeTensors || options.optimizer);
    listDroppedStageCopies(builder);
    if (!format.wholeTensors && !source.unexamined.empty()) {
        std::vector<std::string> names;
        for (const fs::path& path : source.unexamined)
            names.push_back(path.filename());
        builder.warn(fmt::format("these files beside the shards are not carried over: {}", joinFirst(names)));
    }
    return std::move(builder.target);
}

} // namespace shardscope
