#include "app/cli/edit_options.h"

#include "engine/service/edit_operations.h"

#include <algorithm>

namespace shardscope::cli {

std::vector<Option> editsFileOptions(CheckpointRef& checkpoint) {
    const auto addEdits = [&checkpoint](const std::string& given) {
        std::ranges::move(readEdits(given), std::back_inserter(checkpoint.edits));
    };
    const auto addInput = [&checkpoint](const std::string& given) {
        const std::string name = given.substr(0, given.find('='));
        if (name.empty() || name == given)
            refuse("--input takes NAME=PATH, not '{}'", given);
        if (std::ranges::count(checkpoint.inputs, name, &EditInput::name) > 0)
            refuse("--input gives {} twice", name);
        checkpoint.inputs.push_back({name, given.substr(name.size() + 1)});
    };
    return {{"--edits", Action{addEdits}, "A list of edits, which are applied while the checkpoint is read", "FILE"},
            {"--input", Action{addInput}, "A checkpoint that the list names; may be repeated", "NAME=PATH"}};
}

std::vector<Option> EditOptions::options() {
    const auto option = [this](EditKind kind, const std::string& placeholder, std::string help) {
        const auto add = [this, kind](const std::string& value) {
            m_checkpoint.edits.push_back(editOfOption(kind, value));
        };
        return Option{optionOf(kind), Action{add, !placeholder.empty()}, std::move(help), placeholder};
    };
    const auto supply = [this](const std::string& path) {
        from = path;
        finish();
    };
    return {option(EditKind::Take, "PATTERN", "Take these tensors, with their moments, from another checkpoint"),
            {"--from", Action{supply}, "The checkpoint that supplies them", "CHECKPOINT"},
            option(EditKind::ResetOptimizer, "PATTERN", "Start the moments of these tensors anew"),
            option(EditKind::Set, "KEY=VALUE",
                   "Set lr, weight_decay, betas, eps, step or loss_scale; group.1.lr is one group's"),
            option(EditKind::Rename, "REGEX=REPLACEMENT", "Replace what the regular expression matches in each name"),
            option(EditKind::Drop, "PATTERN", "Remove these tensors and their optimizer state"),
            option(EditKind::ResizeVocabulary, "N", "Give the embeddings this many rows; new ones are the mean row"),
            option(EditKind::FoldLora, "", "Add a LoRA adapter to the weights of its base model")};
}

void EditOptions::finish() {
    for (Edit& edit : m_checkpoint.edits) {
        if (edit.edit != EditKind::Take || !edit.from.empty())
            continue;
        if (from.empty())
            refuse("--take needs --from, with the checkpoint that has the tensors");
        edit.from = {inputNameFor(from, m_checkpoint.inputs)};
    }
}

} // namespace shardscope::cli
