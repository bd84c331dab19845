#include "engine/formats/megatron/stages.h"

#include "engine/formats/common/state_dict.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <numeric>

namespace shardscope::megatron {
namespace {

/// A layout reads like "Et*3|(tt|)*29,m|L", where each t is a layer and each bar ends a chunk.
std::vector<Index> sizesInLayout(std::string layout) {
    static const RE2 repeated(R"((?s)(.*?)(?:\(([^()]*)\)|([^()]))\*(\d{1,4})(.*))");
    std::string before, group, letter, after;
    for (int count = 0; RE2::FullMatch(layout, repeated, &before, &group, &letter, &count, &after);) {
        if (layout.size() * count > 1'000'000)
            refuse("the pipeline's layout repeats more than 1,000,000 letters");
        layout = before + join(std::vector(count, group + letter), "") + after;
    }
    std::vector<Index> sizes;
    for (const std::string& chunk : split(layout, '|'))
        sizes.push_back(std::ranges::count(chunk, 't'));
    return sizes;
}

std::vector<Index> sizesByArgs(const py::Value& args, Index layers, int stages) {
    if (const py::Value& layout = args["pipeline_model_parallel_layout"]; !layout.isNone())
        return sizesInLayout(layout.string());
    const Index virtualStages =
        stages == 1 ? 1 : std::clamp<Index>(stepOf(args["virtual_pipeline_model_parallel_size"]).value_or(1), 1, 1024);
    const std::optional<Index> first = stepOf(args["decoder_first_pipeline_num_layers"]);
    const std::optional<Index> last = stepOf(args["decoder_last_pipeline_num_layers"]);
    const bool countsEmbedding = args["account_for_embedding_in_pipeline_split"].truth();
    const bool countsLoss = args["account_for_loss_in_pipeline_split"].truth();
    const Index others = std::max(stages - first.has_value() - last.has_value(), 1);
    std::vector<Index> ofStage(stages,
                               (layers + countsEmbedding + countsLoss - first.value_or(0) - last.value_or(0)) / others);
    ofStage.front() = first.value_or(ofStage.front());
    ofStage.back() = last.value_or(ofStage.back());
    std::vector<Index> sizes;
    for (Index chunk = 0; chunk < stages * virtualStages; ++chunk)
        sizes.push_back(ofStage[chunk % stages] / virtualStages);
    sizes.front() -= countsEmbedding;
    sizes.back() -= countsLoss;
    return sizes;
}

std::vector<Index> nearlyEvenSizes(Index layers, int stages) {
    std::vector<Index> sizes(stages, ceilDiv(layers, stages));
    if (layers - sizes.front() * (stages - 2) < 2)
        std::ranges::fill(sizes, layers / stages);
    const Index atEnds = layers - sizes.front() * (stages - 2);
    sizes.front() = atEnds - atEnds / 2;
    sizes.back() = stages == 1 ? layers : atEnds / 2;
    return sizes;
}

std::vector<Index> sizesOfPartition(Index layers, int stages, const std::string& partition) {
    std::vector<Index> firsts;
    for (const std::string& word : split(partition, ','))
        firsts.push_back(parseIndex(trimmed(word)).value_or(-1));
    firsts.push_back(layers);
    std::vector<Index> sizes(firsts.size() - 1);
    std::ranges::transform(std::span(firsts).subspan(1), firsts, sizes.begin(), std::minus());
    if (firsts.front() != 0 || std::ranges::min(sizes) < 0 || sizes.size() % stages != 0 ||
        (stages == 1 && sizes.size() > 1))
        refuse("for Megatron, --partition is uniform, or lists the first layer of each of the {} or of their virtual "
               "stages, rising from 0 to at most {}; not '{}'",
               counted(stages, "stage"), layers, partition);
    return sizes;
}

} // namespace

std::vector<ModelChunk> chunksOfSizes(const std::vector<Index>& layerCounts) {
    std::vector<ModelChunk> chunks;
    for (const Index count : layerCounts) {
        const Index first = chunks.empty() ? 0 : chunks.back().layers.end;
        chunks.push_back({{first, first + count}, chunks.empty(), chunks.size() + 1 == layerCounts.size()});
    }
    return chunks;
}

std::vector<ModelChunk> chunksOf(const py::Value& args, Index layers, int stages) {
    const std::vector<Index> sizes = sizesByArgs(args, layers, stages);
    if (sizes.size() % stages != 0 || std::ranges::min(sizes) < 0 ||
        std::accumulate(sizes.begin(), sizes.end(), Index{0}, checkedAdd) != layers)
        refuse("the args do not divide {} among {}; --partition says how", counted(layers, "layer"),
               counted(stages, "stage"));
    return chunksOfSizes(sizes);
}

Json pipelineArgsFor(Index layers, int stages, const std::string& partition) {
    const bool isGiven = !partition.empty() && lowerCase(partition) != "uniform";
    if (!isGiven && stages > std::max<Index>(layers, 1))
        refuse("--pp {} is more than the model's {}", stages, counted(layers, "layer"));
    const std::vector<Index> sizes =
        isGiven ? sizesOfPartition(layers, stages, partition) : nearlyEvenSizes(layers, stages);
    Json args;
    for (const std::string_view key : pipelineKeys)
        args.set(key, key.starts_with("account_for") ? Json(false) : Json());
    const auto areEven = [](std::span<const Index> part) {
        return std::ranges::adjacent_find(part, std::not_equal_to()) == part.end();
    };
    const bool isVirtual = std::ssize(sizes) > stages;
    if (isVirtual)
        args.set("virtual_pipeline_model_parallel_size", std::ssize(sizes) / stages);
    if (areEven(sizes)) {
        args.set("num_layers_per_virtual_pipeline_stage", isVirtual ? sizes.front() : Json());
    } else if (!isVirtual && std::ranges::min(sizes) > 0 && areEven(std::span(sizes).subspan(1, stages - 2))) {
        args.set("decoder_first_pipeline_num_layers", sizes.front());
        args.set("decoder_last_pipeline_num_layers", sizes.back());
    } else {
        std::vector<std::string> chunks;
        for (const Index size : sizes)
            chunks.emplace_back(size, 't');
        args.set("pipeline_model_parallel_layout", fmt::format("E{}L", join(chunks, "|")));
    }
    return args;
}

} // namespace shardscope::megatron
