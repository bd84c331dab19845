#include "app/worker/out_of_memory.h"

#include "engine/support/text.h"

namespace shardscope::training {
namespace {

std::string stageAdvice(const RunConfig& config) {
    const int highest = config.optimizer.kind == OptimizerKind::OneBitAdam ? 1
                        : config.optimizer.compresses()                    ? 0
                        : config.moe.experts > 0                           ? 2
                                                                           : 3;
    if (config.zero.stage >= highest)
        return highest == 0 ? "another optimizer, with ZeRO" : "more ranks";
    constexpr std::string_view partitioned[] = {"optimizer state", "gradients", "weights"};
    return fmt::format("ZeRO stage {}{}, which divides the {} among the ranks", config.zero.stage + 1,
                       config.ranks == 1 ? " on several ranks" : "", partitioned[config.zero.stage]);
}

} // namespace

std::string explainOutOfMemory(const std::string& message, const RunConfig& config, std::string_view phase,
                               Index step) {
    // The allocators of libtorch, CUDA, cuBLAS and NCCL share no exception type.
    const auto says = [&](std::string_view words) { return message.find(words) != std::string::npos; };
    const bool host = says("can't allocate memory") || says("std::bad_alloc");
    if (!host && !says("out of memory") && !says("_ALLOC_FAILED"))
        return message;
    std::vector<std::string> remedies;
    if (phase == "forward" || phase == "backward" || phase == "validate") {
        if (config.batch.micro > 1)
            remedies.emplace_back("a smaller train_micro_batch_size_per_gpu");
        if (!config.activationCheckpointing && phase != "validate")
            remedies.emplace_back("activation_checkpointing");
    }
    remedies.push_back(stageAdvice(config));
    return fmt::format("out of {} memory in phase {} at step {}. Try {}. ({})", host ? "host" : "GPU", phase, step,
                       join(remedies, ", or "), message.substr(0, message.find('\n')));
}

} // namespace shardscope::training
