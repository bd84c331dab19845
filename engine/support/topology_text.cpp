#include "engine/support/topology_text.h"

#include "engine/support/text.h"

namespace shardscope {

std::string describeRanks(const Topology& topology) {
    std::vector<std::string> degrees;
    for (const auto& [degree, axis] :
         {std::pair(topology.dp, "data"), {topology.tp, "tensor"}, {topology.pp, "pipeline"}})
        if (degree > 1)
            degrees.push_back(fmt::format("{} {}", formatCount(degree), axis));
    const std::string text =
        degrees.empty() ? "one rank" : join(degrees, " × ") + (degrees.size() == 1 ? "-parallel" : "");
    return topology.ep > 1 ? fmt::format("{}, experts over {}", text, topology.ep) : text;
}

std::string describeTopology(const Topology& topology) {
    std::string text;
    for (const ParallelAxis& axis : parallelAxes)
        if (text.empty() || topology.*axis.degree > 1)
            text += fmt::format("{}{} {}", text.empty() ? "" : ", ", axis.key, topology.*axis.degree);
    return topology.zeroStage ? text + fmt::format(", ZeRO stage {}", *topology.zeroStage) : text;
}

} // namespace shardscope
