#include "engine/formats/deepspeed/names.h"

#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

constexpr std::string_view tiedPrefix = "tied_modules.";

std::optional<int> smallNumber(std::string_view text) {
    const std::optional<Index> number = text.size() <= 6 ? parseIndex(text) : std::nullopt;
    return number ? std::optional(static_cast<int>(*number)) : std::nullopt;
}

} // namespace

std::string modelFileName(int modelRank) {
    return fmt::format("mp_rank_{:02}_model_states.pt", modelRank);
}

std::string rankModelFileName(int dataRank, int modelRank) {
    return fmt::format("zero_pp_rank_{}_{}", dataRank, modelFileName(modelRank));
}

std::string shardFileName(bool bf16, int dataRank, int modelRank) {
    return fmt::format("{}zero_pp_rank_{}_mp_rank_{:02}_optim_states.pt", bf16 ? "bf16_" : "", dataRank, modelRank);
}

std::string layerFileName(int layer, std::optional<int> tensorRank) {
    return fmt::format("layer_{:02}{}-model_states.pt", layer,
                       tensorRank ? fmt::format("-model_{:02}", *tensorRank) : "");
}

std::string expertFileName(std::optional<int> layer, int expert, int modelRank) {
    return fmt::format("{}expert_{}_{}", layer ? fmt::format("layer_{}_", *layer) : "", expert,
                       modelFileName(modelRank));
}

std::string sideFileName(int rank) {
    return fmt::format("shardscope_rank_{}.safetensors", rank);
}

std::string expertGroupName(int ep) {
    return fmt::format("ep_size_{}", ep);
}

Inventory::Inventory(const Listing& listing) {
    const std::pair<std::string_view, Numbers*> kinds[] = {
        {"zero_pp_rank_{}_mp_rank_{}_optim_states.pt", &shards},
        {"bf16_zero_pp_rank_{}_mp_rank_{}_optim_states.pt", &bf16Shards},
        {"zero_pp_rank_{}_mp_rank_{}_model_states.pt", &rankModels},
        {"mp_rank_{}_model_states.pt", &models},
        {"zero_pp_rank_{}_mp_rank_{}optim_states.pt", &oldShards},
        {"layer_{}-model_{}-model_states.pt", &layers},
        {"layer_{}-model_states.pt", &layersWithoutAxis},
        {"layer_{}_expert_{}_mp_rank_{}_model_states.pt", &experts},
        {"expert_{}_mp_rank_{}_model_states.pt", &oldExperts},
        {"expp_rank_{}_mp_rank_{}_optim_states.pt", &expertOptimizers},
        {"shardscope_rank_{}.safetensors", &sideFiles},
    };
    for (const auto& [name, path] : listing.files) {
        for (const auto& [pattern, numbers] : kinds) {
            if (std::optional<std::vector<int>> found = matchNumbers(name, pattern)) {
                numbers->insert(std::move(*found));
                names.push_back(name);
                break;
            }
        }
    }
}

std::optional<ExpertName> expertNameOf(const std::string& name) {
    constexpr std::string_view marker = "deepspeed_moe.experts.deepspeed_experts.";
    const std::size_t found = name.find(marker);
    if (found == std::string::npos)
        return std::nullopt;
    const std::size_t begin = found + marker.size();
    const std::size_t end = name.find('.', begin);
    const std::optional<int> number =
        end == std::string::npos ? std::nullopt : smallNumber(name.substr(begin, end - begin));
    return number ? std::optional(ExpertName{name.substr(0, begin), *number, name.substr(end)}) : std::nullopt;
}

std::optional<LayerName> layerNameOf(const std::string& name) {
    const std::size_t begin = name.starts_with(tiedPrefix) ? tiedPrefix.size() : 0;
    const std::size_t dot = name.find('.', begin);
    if (dot == std::string::npos)
        return std::nullopt;
    if (begin > 0)
        return LayerName{std::nullopt, name.substr(begin, dot - begin), name.substr(dot + 1)};
    const std::optional<int> number = smallNumber(name.substr(0, dot));
    return number ? std::optional(LayerName{number, "", name.substr(dot + 1)}) : std::nullopt;
}

std::string tiedName(const std::string& tie, const std::string& key) {
    return fmt::format("{}{}.{}", tiedPrefix, tie, key);
}

std::vector<std::size_t> roundRobinOrder(std::size_t count, std::size_t partitions) {
    std::vector<std::size_t> order;
    for (std::size_t first = 0; first < std::min(partitions, count); ++first)
        for (std::size_t index = first; index < count; index += partitions)
            order.push_back(index);
    return order;
}

} // namespace shardscope::deepspeed
