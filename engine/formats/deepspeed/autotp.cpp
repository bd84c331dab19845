#include "engine/formats/deepspeed/autotp.h"

#include "engine/models/model.h"

#include <numeric>

namespace shardscope::deepspeed {
namespace {

/// Deals complete units out to the ranks. What fills no unit goes to the last.
std::vector<Index> dealt(Index size, Index unit, int ranks) {
    const Index units = size / unit;
    std::vector<Index> widths;
    for (int rank = 0; rank < ranks; ++rank)
        widths.push_back((units / ranks + (rank < units % ranks ? 1 : 0)) * unit);
    widths.back() += size % unit;
    return widths;
}

/// AutoTP takes every layer for attention unless its name says otherwise.
bool isCutByHeads(const std::string& name) {
    const std::string module = name.substr(0, name.rfind('.'));
    for (const std::string_view word : {"mlp", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"})
        if (module.find(word) != std::string::npos)
            return false;
    return module != "lm_head" && module != "embed_out";
}

Index grainOf(const Layout& source) {
    const py::Value& config = source.state.other["ds_config"]["tensor_parallel"];
    const py::Value& grain = config[config.find("tp") ? "tp" : "tensor_parallel"]["tp_grain_size"];
    return grain.isNumber() ? std::max<Index>(grain.integer(), 1) : 1;
}

Widths widthsAt(const Tensor& tensor, const Split& split, std::optional<Index> heads, Index grain, int ranks) {
    const Widths uncut = widthsOf(tensor.name, split, {tensor.shape[split.axis]});
    Widths widths;
    for (const std::vector<Index>& part : uncut) {
        const Index size = part.front();
        const bool byHeads = heads && size > 0 && size % *heads == 0;
        widths.push_back(dealt(size, byHeads ? size / *heads : size >= grain ? grain : 1, ranks));
    }
    return widths;
}

bool isAsInSource(const Tensor& tensor, const Widths& widths) {
    const std::vector<Shape> shapes = tensor.split ? tensor.split->shapes : std::vector<Shape>();
    for (std::size_t rank = 0; shapes.size() > 1 && rank < shapes.size(); ++rank) {
        const auto add = [&](Index sum, const std::vector<Index>& part) { return sum + part.at(rank); };
        if (std::accumulate(widths.begin(), widths.end(), Index{0}, add) != shapes[rank][tensor.split->axis])
            return false;
    }
    return true;
}

bool isEven(const Widths& widths) {
    return std::ranges::all_of(widths, [](const std::vector<Index>& part) { return part.front() == part.back(); });
}

} // namespace

std::optional<Index> keyValueHeadsOf(const Layout& source) {
    if (!source.model)
        return std::nullopt;
    const Json& root = source.model->config;
    const Json& config = root["text_config"].isObject() ? root["text_config"] : root;
    for (const std::string_view key : {"multi_query_group_num", "num_kv_heads", "num_key_value_heads",
                                       "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"})
        if (config[key].isInteger() && config[key].integer() > 0)
            return config[key].integer();
    return std::nullopt;
}

Widths autoTpWidthsOf(const Layout& source, const Tensor& tensor, const Split& split, std::optional<Index> heads,
                      int tp) {
    const Index grain = grainOf(source);
    const bool byHeads = isCutByHeads(tensor.name);
    const bool hasSlices = tensor.split && tensor.split->shapes.size() > 1;
    const auto widths = [&](int ranks) {
        return widthsAt(tensor, split, byHeads ? heads : std::nullopt, grain, ranks);
    };
    const Widths before = widths(source.topology.tp);
    const bool isReproduced = isAsInSource(tensor, before);
    // Heads that went evenly to the source's ranks also go evenly to a divisor of them.
    const bool needsNoHeads =
        hasSlices && source.topology.tp % tp == 0 && isReproduced && isEven(before) && isEven(widths(tp));
    if (byHeads && !heads && !needsNoHeads)
        refuse("AutoTP cuts {} between key-value heads, and the checkpoint does not say how many there are; give the "
               "model's config.json with --model",
               tensor.name);
    if (!isReproduced)
        refuse("the source's slices of {} are not those that AutoTP gives a model{}, so --tp {} cannot be placed; "
               "check that config.json is this model's",
               tensor.name, heads ? fmt::format(" with {} key-value heads", *heads) : "", tp);
    return widths(tp);
}

} // namespace shardscope::deepspeed
