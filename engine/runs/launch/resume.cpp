#include "engine/runs/launch/resume.h"

#include "engine/checkpoint/formats/deepspeed/foreign_files.h"
#include "engine/checkpoint/open.h"
#include "engine/runs/config_document.h"
#include "engine/runs/model_shapes.h"
#include "engine/support/text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

namespace shardscope {
namespace {

constexpr std::string_view tagPrefix = "global_step";

/// The run's own, by step.
std::map<Index, fs::path> savedCheckpoints(const RunFolder& run) {
    std::map<Index, fs::path> found;
    std::error_code ignored;
    for (const fs::directory_entry& entry : fs::directory_iterator(run.checkpoints(), ignored))
        if (const std::string name = entry.path().filename().string(); name.starts_with(tagPrefix))
            if (const std::optional<Index> step = parseIndex(name.substr(tagPrefix.size())))
                found.emplace(*step, entry.path());
    return found;
}

std::vector<fs::path> laterCheckpoints(const RunFolder& run, const fs::path& resumed, Index step) {
    std::vector<fs::path> later;
    std::error_code ignored;
    for (const auto& [saved, path] : savedCheckpoints(run))
        if (saved >= step && !fs::equivalent(path, resumed, ignored))
            later.push_back(path);
    return later;
}

Layout openWhole(const fs::path& path) {
    Layout layout = openCheckpoint(path);
    requireWhole(layout);
    deepspeed::requireOneSave(layout);
    return layout;
}

std::optional<Layout> newestWhole(const RunFolder& run, std::vector<Finding>& findings) {
    const std::map<Index, fs::path> saved = savedCheckpoints(run);
    for (auto checkpoint = saved.rbegin(); checkpoint != saved.rend(); ++checkpoint) {
        try {
            return openWhole(checkpoint->second);
        } catch (const Error& error) {
            findings.push_back({Severity::Warning, "damaged_checkpoint",
                                fmt::format("resume: passing over step {}: {}", checkpoint->first, error.what())});
        }
    }
    if (!saved.empty())
        refuse("resume: no checkpoint in {} is whole", run.checkpoints().string());
    return std::nullopt;
}

void requireSameModel(const Layout& layout, const RunConfig& config) {
    std::map<std::string_view, const Tensor*> tensors;
    for (const Tensor& tensor : layout.tensors) {
        tensors.emplace(tensor.name, &tensor);
        for (const std::string& alias : tensor.aliases)
            tensors.emplace(alias, &tensor);
    }
    std::vector<std::string> faults;
    std::vector<const Tensor*> used;
    for (const ParameterShape& parameter : parametersOf(config.model, config.moe)) {
        const auto found = tensors.find(parameter.name);
        if (found == tensors.end()) {
            faults.push_back("it lacks " + parameter.name);
            continue;
        }
        used.push_back(found->second);
        if (!std::ranges::equal(found->second->shape, parameter.shape))
            faults.push_back(fmt::format("its {} is [{}], not [{}]", parameter.name,
                                         fmt::join(found->second->shape, ", "), fmt::join(parameter.shape, ", ")));
    }
    std::ranges::sort(used);
    for (const Tensor& tensor : layout.tensors)
        if (tensor.kind == TensorKind::Trainable && !std::ranges::binary_search(used, &tensor))
            faults.push_back("the model lacks its " + tensor.name);
    if (!faults.empty())
        refuse("resume: {} is of another model: {}", layout.folder.string(), joinFirst(faults, 3));
}

} // namespace

ResumePoint findResumePoint(const RunFolder& run, const fs::path& asked, const RunConfig& config,
                            std::vector<Finding>& findings) {
    const std::optional<Layout> layout = asked.empty() ? newestWhole(run, findings) : openWhole(asked);
    if (!layout) {
        findings.push_back(
            {Severity::Warning, "nothing_saved", "resume: the run has saved no checkpoint, so it starts from step 0"});
        return {};
    }
    if (!layout->state.step)
        refuse("resume: {} records no step; to start from its weights, merge it into a folder and give that as the "
               "config's model",
               layout->folder.string());
    requireSameModel(*layout, config);
    const bool isFile = fs::is_regular_file(asked) && layout->tag.empty();
    ResumePoint point{fs::weakly_canonical(fs::absolute(isFile ? asked : layout->folder)), *layout->state.step};
    if (const int saved = layout->topology.dp; saved != config.ranks && layout->topology.zeroStage)
        findings.push_back({Severity::Note, "resharding",
                            fmt::format("resume: saved by {}, and resharded for {} as it loads", counted(saved, "rank"),
                                        config.ranks)});
    if (const Index later = std::ssize(laterCheckpoints(run, point.path, point.step)); later > 0)
        findings.push_back(
            {Severity::Warning, "superseded",
             fmt::format("resume: {} from step {} on will move to {}", counted(later, "other checkpoint"), point.step,
                         (run.attemptFolder(run.attemptCount() + 1) / "superseded").string())});
    return point;
}

void noteConfigChanges(const Json& before, const Json& after, std::vector<Finding>& findings) {
    std::map<std::string, std::pair<Json, Json>> values;
    for (auto& [key, value] : flattenConfig(before))
        values[key].first = std::move(value);
    for (auto& [key, value] : flattenConfig(after))
        values[key].second = std::move(value);
    const auto text = [](const Json& value) { return value.isNull() ? "not set" : toText(value); };
    for (const auto& [key, both] : values)
        if (!(both.first == both.second))
            findings.push_back({Severity::Note, "changed_key",
                                fmt::format("{}: was {}, and is now {}", key, text(both.first), text(both.second))});
}

void setAsideLaterCheckpoints(const RunFolder& run, const Attempt& attempt) {
    const std::vector<fs::path> later = laterCheckpoints(run, attempt.resume, attempt.resumeStep);
    if (later.empty())
        return;
    const fs::path folder = run.attemptFolder(attempt.number) / "superseded";
    fs::create_directories(folder);
    for (const fs::path& checkpoint : later)
        fs::rename(checkpoint, folder / checkpoint.filename());
    if (const std::map<Index, fs::path> left = savedCheckpoints(run); left.empty())
        fs::remove(run.checkpoints() / "latest");
    else
        replaceFile(run.checkpoints() / "latest", left.rbegin()->second.filename().string());
}

} // namespace shardscope
