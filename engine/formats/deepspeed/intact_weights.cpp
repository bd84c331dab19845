#include "engine/formats/deepspeed/intact_weights.h"

#include "engine/formats/common/file_names.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

bool holdsMasters(const std::string& name) {
    return (name.ends_with("_optim_states.pt") && !name.starts_with("expp_rank_")) ||
           (name.starts_with("zero/") && name.ends_with("/fp32.pt"));
}

bool isOptimizerFile(const std::string& name) {
    return name.ends_with("_optim_states.pt") || name.starts_with("zero/") || name.starts_with("shardscope_rank_");
}

} // namespace

std::shared_ptr<const Layout> intactWeightsOf(const Layout& damaged) {
    if (!dynamic_cast<const Details*>(damaged.details.get()))
        return nullptr;
    // A stray file does not count: there, the model file may be the one of another save.
    std::vector<std::string> unreadable;
    for (const File& file : damaged.files)
        if ((file.status == FileStatus::Missing || file.status == FileStatus::Damaged) && isOptimizerFile(file.name))
            unreadable.push_back(file.name);
    const std::set<std::string_view> names(unreadable.begin(), unreadable.end());
    const auto isOtherError = [&](const Finding& each) {
        return each.severity == Severity::Error && !names.contains(each.file) &&
               each.code != finding::missingOptimizer && each.code != finding::unfinishedSave &&
               each.code != finding::missingResumeState;
    };
    if (unreadable.empty() || std::ranges::any_of(damaged.findings, isOtherError))
        return nullptr;

    const bool lacksMasters = std::ranges::any_of(unreadable, holdsMasters);
    auto layout = std::make_shared<Layout>(damaged);
    for (Tensor& tensor : layout->tensors) {
        if (lacksMasters && tensor.kind == TensorKind::Trainable && !tensor.find(role::weight))
            return nullptr;
        std::erase_if(tensor.contents, [&](const Content& content) {
            return content.role != role::weight && (lacksMasters || content.role != role::master);
        });
    }
    std::erase_if(layout->findings, [&](const Finding& each) { return names.contains(each.file); });
    layout->findings.push_back(
        {.code = std::string(finding::missingOptimizer),
         .message =
             fmt::format("{}, as {} cannot be read{}",
                         lacksMasters ? "all fp32 masters and optimizer state" : "the optimizer state",
                         joinFirst(unreadable, 3), lacksMasters ? "; every weight is in training precision" : "")});
    return layout;
}

bool isLostShard(const File& file) {
    return (file.status == FileStatus::Missing || file.status == FileStatus::Damaged) &&
           file.name.find("zero_pp_rank_") != std::string::npos;
}

bool sparesTrainedParameters(const Finding& fault) {
    const std::optional<std::vector<int>> ranks =
        matchNumbers(fault.file, "zero_pp_rank_{}_mp_rank_{}_model_states.pt");
    return fault.code == "missing_shard" && ranks && ranks->front() > 0;
}

} // namespace shardscope::deepspeed
