#include "engine/formats/common/target.h"

#include "engine/conversion/ledger.h"
#include "engine/conversion/quantization.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/companions.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

const Format& writerOf(const std::string& name) {
    std::vector<std::string> choices;
    for (const Format& format : formats()) {
        if (format.write && format.name == lowerCase(name))
            return format;
        if (format.write && !format.consolidated)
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

} // namespace

Target proposeTarget(const Layout& source, const TargetOptions& options) {
    checkDegrees(options);
    const Format& format = writerOf(options.format.empty() ? source.format : options.format);
    checkGivenHyperparameters(source, options);
    TargetBuilder builder(source, options);
    builder.target.layout.format = format.name;
    builder.target.layout.state.step = source.state.step;
    format.write(builder);
    requireQuantizedTypesKept(source, builder.target.layout);
    if (!format.consolidated)
        carryCompanions(builder);
    listWhatIsDropped(builder, !format.consolidated || options.optimizer);
    return std::move(builder.target);
}

} // namespace shardscope
