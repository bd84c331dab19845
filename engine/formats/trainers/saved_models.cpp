#include "engine/formats/trainers/saved_models.h"

#include "engine/formats/trainers/full_state.h"
#include "engine/formats/trainers/verl_step.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

/// A larger number in a name is a step or a date.
constexpr int mostModels = 64;

struct Naming {
    std::string_view model;
    /// Only FSDP numbers each optimizer as its model.
    std::string_view optimizer;
    std::string_view format;
};
constexpr Naming namings[] = {{acceleratesTag, "", ""},
                              {"pytorch_model_fsdp_0", "optimizer_0", "dcp"},
                              {fsdpFullModelFile, "optimizer.bin", fsdpFullFormat},
                              {"model.safetensors", "", plainFormat},
                              {"pytorch_model.bin", "", plainFormat}};

bool isNumberedFrom(std::string_view name, std::string_view first) {
    return !first.empty() && name == nameForModel(first, modelNumberIn(name));
}

} // namespace

std::string nameForModel(std::string_view first, int number) {
    if (number == 0)
        return std::string(first);
    const std::size_t end = std::min(first.find_first_of("./"), first.size());
    const std::string_view stem = first.substr(0, first.substr(0, end).ends_with("_0") ? end - 2 : end);
    return fmt::format("{}_{}{}", stem, number, first.substr(end));
}

int modelNumberIn(std::string_view name) {
    const std::string_view stem = name.substr(0, name.find_first_of("./"));
    const std::size_t mark = stem.rfind('_');
    const Index number = mark == std::string_view::npos ? 0 : parseIndex(stem.substr(mark + 1)).value_or(0);
    return number < mostModels ? static_cast<int>(number) : 0;
}

bool namesSavedModel(std::string_view name) {
    return std::ranges::any_of(namings, [&](const Naming& naming) { return isNumberedFrom(name, naming.model); });
}

bool namesSavedOptimizer(std::string_view name) {
    return name == "optimizer.pt" || isNumberedFrom(name, "optimizer.bin") || isNumberedFrom(name, "optimizer_0");
}

std::optional<SavedModels> savedModelsIn(const Listing& folder, TrainerKind trainer) {
    if (trainer == TrainerKind::Verl)
        return SavedModels{verlRolesIn(folder)};
    if (trainer != TrainerKind::Accelerate)
        return std::nullopt;
    std::vector<std::string> names(folder.folders.begin(), folder.folders.end());
    for (const auto& [name, path] : folder.files)
        names.push_back(name);
    for (const Naming& naming : namings) {
        if (std::ranges::none_of(names, [&](const std::string& name) { return isNumberedFrom(name, naming.model); }))
            continue;
        // DeepSpeed's marker names the last model that was saved.
        if (const auto marker = folder.files.find("latest"); naming.format.empty() && marker != folder.files.end())
            names.emplace_back(trimmed(marker->second.readText(4096)));
        int last = 0;
        for (const std::string& name : names)
            if (isNumberedFrom(name, naming.model) || isNumberedFrom(name, naming.optimizer))
                last = std::max(last, modelNumberIn(name));
        SavedModels models{.format = naming.format};
        for (int number = 0; number <= last; ++number)
            models.entries.push_back(nameForModel(naming.model, number));
        return last > 0 ? std::optional(std::move(models)) : std::nullopt;
    }
    return std::nullopt;
}

} // namespace shardscope
