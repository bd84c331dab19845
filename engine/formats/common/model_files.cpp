#include "engine/formats/common/model_files.h"

#include "engine/edits/borrowing.h"
#include "engine/formats/common/layout_builder.h"
#include "engine/models/model.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope {
namespace {

constexpr std::string_view templateFolder = "additional_chat_templates";

/// These can name remote code in `auto_map`.
constexpr std::string_view configNames[] = {"config.json", "tokenizer_config.json", "preprocessor_config.json",
                                            "video_preprocessor_config.json", "processor_config.json"};

bool isStandardName(const std::string& name) {
    static const RE2 names(
        R"((generation|adapter|audio_tokenizer|quantize|quantization|hf_quant)_config\.json)"
        R"(|(tokenizer|special_tokens_map|added_tokens|tekken|normalizer|emoji|byte_maps)\.json)"
        R"(|(vocab|vocab-src|vocab-tgt|entity_vocab|target_vocab|word_shape|word_pronunciation)\.json)"
        R"(|(tokenizer|spiece|sentencepiece|sentencepiece\.bpe|spm|spm_char|tiktoken)\.model)"
        R"(|tokenizer\.model\.v\w+|.*\.tiktoken|(source|target)\.spm|prophetnet\.tokenizer)"
        R"(|(vocab|merges|dict)\.txt|bpe\.codes|chat_template\.(jinja|json))");
    return RE2::FullMatch(name, names) || std::ranges::find(configNames, name) != std::end(configNames);
}

std::vector<std::string> allMatches(const std::string& text, const RE2& pattern) {
    std::vector<std::string> matches;
    re2::StringPiece rest(text);
    for (std::string match; RE2::FindAndConsume(&rest, pattern, &match);)
        matches.push_back(match);
    return matches;
}

/// Lists the files that a config or module needs: modules as in "modeling_x.XModel", relative imports and vocabularies.
std::vector<std::string> filesNeededBy(const std::string& name, const Location& path) {
    static const RE2 autoMap(R"re("auto_map"\s*:\s*(\{[^}]*\}|\[[^\]]*\]))re");
    static const RE2 classReference(R"re("(\w+)\.\w+")re");
    static const RE2 relativeImport(R"re((?m)^\s*from\s+\.(?:\s+import\s+)?(\w+))re");
    static const RE2 vocabulary(R"re(["']\w+_file["']\s*:\s*["']([\w.-]+)["'])re");
    const bool isModule = name.ends_with(".py");
    if (!isModule && std::ranges::find(configNames, name) == std::end(configNames))
        return {};
    const std::string text = path.readText();
    std::vector<std::string> needed =
        isModule ? allMatches(text, relativeImport) : allMatches(join(allMatches(text, autoMap), ""), classReference);
    for (std::string& module : needed)
        module += ".py";
    for (const std::string& file : isModule ? allMatches(text, vocabulary) : std::vector<std::string>())
        if (!isCheckpointFileName(file))
            needed.push_back(file);
    return needed;
}

} // namespace

ModelFiles modelFilesIn(const Location& folder) {
    const Listing listing = Listing::of(folder);
    std::vector<std::string> pending;
    for (const auto& [name, path] : listing.files)
        if (isStandardName(name))
            pending.push_back(name);
    if (listing.folders.contains(templateFolder))
        for (const auto& [name, path] : Listing::of(folder / templateFolder).files)
            if (name.ends_with(".jinja"))
                pending.push_back(fmt::format("{}/{}", templateFolder, name));
    ModelFiles files;
    while (!pending.empty()) {
        const std::string name = std::move(pending.back());
        pending.pop_back();
        if ((folder / name).isFile() && files.emplace(name, folder / name).second)
            std::ranges::move(filesNeededBy(name, folder / name), std::back_inserter(pending));
    }
    return files;
}

bool isAdapterConfig(const Location& file) {
    return file.isFile() && file.readJson().find("peft_type") != nullptr;
}

void findModel(LayoutBuilder& builder, const std::optional<Listing>& around) {
    const std::string name = "config.json";
    const Location given(builder.options.model);
    const auto givesOnlyAdapter = [&] {
        const auto holdsAdapter = [&](const FolderEntry& entry) {
            return entry.name == "adapter_config.json" ||
                   (entry.isFolder && (given / entry.name / "adapter_config.json").isFile());
        };
        return isAdapterConfig(given) ||
               (!(given / name).isFile() && std::ranges::any_of(given.listIfReadable(), holdsAdapter));
    };
    if (!given.empty() && !givesOnlyAdapter()) {
        const Location file = given.isFolder() ? given / name : given;
        if (!file.isFile())
            refuse("--model takes a config.json, an adapter_config.json or their folder, and there is no {}",
                   file.string());
        builder.layout.model = std::make_shared<const Model>(readModel(file.resolved()));
        return;
    }
    const Location& own = builder.listing.folder;
    // verl keeps the model's files in a folder of their own.
    std::vector folders{own, own / "huggingface"};
    if (around)
        folders.push_back(around->folder);
    else if (const std::string& format = builder.layout.format;
             format == "deepspeed" || format == "universal" || format.starts_with("megatron"))
        folders.push_back(own.parent());
    const auto found = std::ranges::find_if(folders, [&](const Location& folder) { return (folder / name).isFile(); });
    try {
        if (found != folders.end())
            builder.layout.model = std::make_shared<const Model>(readModel(*found / name));
    } catch (const Error& error) {
        builder.report({.severity = Severity::Warning, .code = "damaged_config", .message = error.what()});
    }
}

ModelFiles modelFilesOf(const Layout& layout) {
    if (layout.folder.empty())
        return {};
    ModelFiles files;
    const auto baseFile =
        std::ranges::find_if(layout.files, [](const File& file) { return file.name.starts_with(baseFilePrefix); });
    const Location base = baseFile == layout.files.end() ? Location() : baseFile->location.parent();
    const Location config = layout.model ? layout.model->configFile : Location();
    if (!config.empty() && layout.model->folder != base)
        files = modelFilesIn(layout.model->folder);
    files.merge(modelFilesIn(layout.folder));
    if (!layout.tag.empty())
        files.merge(modelFilesIn(layout.folder.parent()));
    if (!base.empty())
        files.merge(modelFilesIn(base));
    if (!config.empty())
        files["config.json"] = config;
    if (layout.edits && layout.edits->foldsAdapter)
        files.erase("adapter_config.json");
    return files;
}

std::string configWithType(std::string config, DType dtype) {
    // The text is edited in place, because a round trip through JSON would rewrite values such as Infinity.
    static const RE2 entry(R"re(("(?:torch_)?dtype"\s*:\s*")b?float\d+")re");
    RE2::GlobalReplace(&config, entry, fmt::format(R"(\1{}")", nameOf(dtype)));
    return config;
}

} // namespace shardscope
