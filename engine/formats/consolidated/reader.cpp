#include "engine/containers/safetensors_file.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/consolidated/consolidated.h"
#include "engine/formats/consolidated/ungathered.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/formats/trainers/saved_models.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope::consolidated {
namespace {

constexpr std::string_view indexSuffix = ".index.json";
/// Loaders look in this order: FSDP resumes from the first, and transformers takes a single file before an index.
constexpr std::string_view modelFiles[] = {"pytorch_model_fsdp.bin", "model.safetensors",
                                           "pytorch_model.bin",      "adapter_model.safetensors",
                                           "adapter_model.bin",      "diffusion_pytorch_model.safetensors"};

/// "model-00002-of-00006.safetensors" is shard 2 of 6 of "model.safetensors".
struct ShardName {
    std::string stem;
    std::string extension;
    int count = 0;
};

std::optional<ShardName> shardNameOf(const std::string& name) {
    const std::string stem = fs::path(name).stem();
    constexpr std::size_t length = std::string_view("-00002-of-00006").size();
    const auto numbers =
        stem.size() > length ? matchNumbers(stem.substr(stem.size() - length), "-{}-of-{}") : std::nullopt;
    return numbers ? std::optional(
                         ShardName{stem.substr(0, stem.size() - length), fs::path(name).extension(), numbers->back()})
                   : std::nullopt;
}

/// Returns the index, lone file or one shard that stands for the folder's model, or nothing if there is none.
std::string mainFileOf(const Listing& listing) {
    if (!listing.chosen.empty()) {
        const std::optional<ShardName> shard = shardNameOf(listing.chosen);
        const std::string index = shard ? shard->stem + shard->extension + std::string(indexSuffix) : "";
        const bool isSideFile = listing.chosen == "config.json" || listing.chosen == trainerStateFile;
        if (!isSideFile)
            return listing.has(index) ? index : shard || listing.chosen.ends_with(indexSuffix) ? listing.chosen : "";
    }
    for (const std::string_view name : modelFiles)
        for (const std::string& candidate : {std::string(name), std::string(name) + std::string(indexSuffix)})
            if (listing.has(candidate))
                return candidate;
    for (const auto& [name, path] : listing.files)
        if (name.ends_with(".safetensors" + std::string(indexSuffix)))
            return name;
    for (const auto& [name, path] : listing.files)
        if (shardNameOf(name) && isCheckpointFileName(name))
            return name;
    return {};
}

std::string firstBytesOf(const Listing& listing) {
    const auto file = listing.files.find(listing.chosen);
    if (file == listing.files.end())
        return {};
    return ByteSource(*file->second.open()).readUpTo(0, 32);
}

class Reader {
public:
    explicit Reader(LayoutBuilder& builder) : m_builder(builder), m_state(builder.layout.state) {}

    void run() {
        const std::string main = mainFileOf(m_builder.listing);
        if (main.ends_with(indexSuffix))
            readIndexed(main);
        else if (const std::optional<ShardName> shard = shardNameOf(main))
            readNumbered(*shard);
        else
            readOne(m_builder.expect(main.empty() ? m_builder.listing.chosen : main));
        checkPieces();
        if (!main.empty() || isFullState(m_builder.layout.format))
            readTrainerFiles();
        addEntries();
        if (!m_optimizer.stateDict.isNone())
            addOptimizer();
        applyOwnMetadata(m_builder, m_ownMetadata);
        reportUngathered(m_builder);
        reportOtherRanks();
        if (m_sources.size() == 1 && !m_torch.root.isNone() && !isFullState(m_builder.layout.format))
            m_builder.layout.details = std::make_shared<const TorchDetails>(std::move(m_torch));
    }

private:
    struct Source {
        FileId file;
        NamedValues entries;
    };

    void readIndexed(const std::string& index) {
        std::map<std::string, std::vector<std::string>> promised;
        m_builder.parse(m_builder.expect(index), [&](const ByteSource& source) {
            const Json json = parseJson(source.location().readText(Index{1} << 30), "the index");
            if (const Json& bytes = json["metadata"]["total_size"]; bytes.isInteger())
                m_indexedBytes = bytes.integer();
            for (const auto& [name, file] : json["weight_map"].object()) {
                if (!isPlainName(file.string()))
                    refuse("it points outside its folder, to {}", file.string());
                promised[file.string()].push_back(name);
            }
        });
        std::vector<std::string> shards;
        for (const auto& [fileName, names] : promised)
            shards.push_back(fileName);
        m_builder.willParse(shards);
        for (const auto& [fileName, names] : promised) {
            const FileId file = m_builder.expect(fileName);
            readOne(file);
            m_builder.isIntact(file) ? keepPromised(m_sources.back(), names)
                                     : void(lastFindingAbout(fileName).tensors = names);
        }
        m_builder.layout.flavour += fmt::format(", {}", counted(std::ssize(promised), "shard"));
    }

    Finding& lastFindingAbout(const std::string& file) {
        return *std::find_if(m_builder.layout.findings.rbegin(), m_builder.layout.findings.rend(),
                             [&](const Finding& finding) { return finding.file == file; });
    }

    /// The index decides which shard's copy of a tensor counts.
    void keepPromised(Source& source, const std::vector<std::string>& names) {
        std::unordered_set<std::string_view> absent(names.begin(), names.end());
        std::vector<std::string> surplus;
        std::erase_if(source.entries, [&](const auto& entry) {
            return absent.erase(entry.first) == 0 && (surplus.push_back(entry.first), true);
        });
        const std::string& file = m_builder.layout.files[source.file].name;
        if (std::vector<std::string> missing(absent.begin(), absent.end()); !missing.empty())
            m_builder.report(
                {.code = "missing_tensor",
                 .message = fmt::format("{} lacks {}, which the index puts there", file, joinFirst(missing)),
                 .file = file,
                 .tensors = missing});
        if (!surplus.empty())
            m_builder.report(
                {.severity = Severity::Warning,
                 .code = std::string(finding::unreadWeights),
                 .message = fmt::format("{} holds {}, which the index does not put there", file, joinFirst(surplus)),
                 .file = file,
                 .tensors = surplus});
    }

    void readNumbered(const ShardName& shard) {
        m_builder.checkPlausible(shard.count);
        for (int number = 1; number <= shard.count; ++number)
            readOne(
                m_builder.expect(fmt::format("{}-{:05}-of-{:05}{}", shard.stem, number, shard.count, shard.extension)));
    }

    void readOne(FileId file) {
        m_builder.parse(file, [&](const ByteSource& source) {
            const std::string start = source.readUpTo(0, 32);
            const bool isSafetensors = startsSafetensors(start) ||
                                       (!startsTorchFile(start) && source.location().key().ends_with(".safetensors"));
            m_builder.layout.flavour = isSafetensors ? "safetensors" : "torch.save";
            m_sources.push_back(
                {file, isSafetensors ? entriesOfSafetensors(file, source) : entriesOfTorch(file, source)});
        });
    }

    /// Ranks that use PyTorch's HuggingFaceStorageWriter without `save_distributed` overwrite each other's files. Only
    /// the size in the index shows that.
    void checkPieces() {
        if (!m_holdsPieces || !m_builder.layout.whole())
            return;
        Index stored = 0;
        for (const File& file : m_builder.layout.files)
            for (const Record& record : file.records)
                stored += record.bytes;
        if (!m_indexedBytes)
            refuse(
                "{} may hold only pieces of tensors, as PyTorch's HuggingFaceStorageWriter saves them, and the index "
                "that would tell is missing",
                m_builder.layout.files.front().name);
        if (stored != *m_indexedBytes)
            m_builder.report({.code = "gap",
                              .message = fmt::format("its files hold {} of the {} that the index lists: the ranks "
                                                     "overwrote each other's pieces",
                                                     formatCount(stored), counted(*m_indexedBytes, "byte")),
                              .advice = "Save again with HuggingFaceStorageWriter(save_distributed=True)."});
    }

    NamedValues entriesOfSafetensors(FileId file, const ByteSource& source) {
        SafetensorsFile read = readSafetensors(source);
        py::Items other;
        for (const auto& [key, value] : read.metadata) {
            m_holdsPieces |= key == "DCP_SHARDING_INFO";
            if (key == ownMetadataKey)
                m_ownMetadata = parseOwnMetadata(value);
            else if (key == "step")
                m_state.step = parseIndex(value);
            else if (key != "format" && !key.starts_with("DCP_"))
                other.emplace_back(key, value);
        }
        m_state.other = py::makeDict(std::move(other));
        NamedValues entries;
        entries.reserve(read.entries.size());
        for (std::int32_t record = 0; record < std::ssize(read.entries); ++record) {
            SafetensorsEntry& entry = read.entries[record];
            py::Value tensor = py::makeNode(py::Kind::Tensor);
            const auto storage =
                std::make_shared<py::Storage>(py::Storage{.bytes = read.records[record].bytes, .record = record});
            tensor.node()->call->tensor =
                py::TensorView{storage, entry.dtype, 0, entry.shape, contiguousStrides(entry.shape)};
            entries.emplace_back(std::move(entry.name), std::move(tensor));
        }
        m_builder.layout.files[file].records = std::move(read.records);
        return entries;
    }

    NamedValues entriesOfTorch(FileId file, const ByteSource& source) {
        TorchFile read = readTorchFile(source);
        m_builder.layout.files[file].records = std::move(read.records);
        py::Value root = m_torch.root = read.root;
        if (isOptimizerStateDict(root)) {
            m_optimizer = {file, root};
            return {};
        }
        if (!root.isMapping())
            return root.isTensor() || !holdsTensor(root) || root.className().starts_with("torch._")
                       ? NamedValues{{"tensor", root}}
                       : flattenStateDict(root);
        if (root[ownMetadataKey].isString())
            m_ownMetadata = parseOwnMetadata(root[ownMetadataKey].string());
        // Lightning's lists of optimizers and schedulers have a reader of their own.
        if (!root["pytorch-lightning_version"].isString() || !holdsTensor(root["state_dict"]))
            root = takeTrainingState(file, root);
        for (const std::string_view key : {"state_dict", "model_state_dict", "model", "module", "model_state", "net"}) {
            if (holdsTensor(root[key]) && !root[key].isTensor()) {
                m_state.step = trainingStepOf(root);
                m_state.other = root.without({key});
                m_torch.modelKey = key;
                return flattenStateDict(root[key]);
            }
        }
        // Without a model of its own, every tensor counts, and the rest is the user's.
        py::Items tensors;
        py::Items other;
        const bool isStateDict = root.className() == "collections.OrderedDict";
        for (const auto& item : root.items())
            (isStateDict || holdsTensor(item.second) ||
                     (item.first.isString() && item.first.string().find('.') != std::string::npos)
                 ? tensors
                 : other)
                .push_back(item);
        m_state.other = py::makeDict(std::move(other));
        m_state.step = trainingStepOf(m_state.other);
        return flattenStateDict(py::makeDict(std::move(tensors)));
    }

    py::Value takeTrainingState(FileId file, py::Value root) {
        const auto only = [](const py::Value& value) {
            return value.isSequence() && value.elements().size() == 1 ? value.elements().front() : value;
        };
        for (const std::string_view key : {"lr_scheduler", "scheduler", "scheduler_state_dict", "lr_schedulers"}) {
            if (only(root[key]).isMapping()) {
                m_state.scheduler = only(root[key]);
                m_torch.schedulerKey = key;
                root = root.without({key});
            }
        }
        for (const auto& [key, value] : py::Items(root.items())) {
            const bool several =
                value.isSequence() && value.elements().size() > 1 && isOptimizerStateDict(value.elements().front());
            if (!key.isString() || !(several || isOptimizerStateDict(only(value))))
                continue;
            if (several || !m_optimizer.stateDict.isNone())
                m_builder.report({.severity = Severity::Warning,
                                  .code = std::string(finding::unreadState),
                                  .message = fmt::format("the state of further optimizers, under '{}'", key.string())});
            else
                std::tie(m_optimizer, m_torch.optimizerKey) =
                    std::pair(UnshardedOptimizer{file, only(value)}, key.string());
            root = root.without({key.string()});
        }
        return root;
    }

    void readTrainerFiles() {
        const Listing& listing = m_builder.listing;
        const auto load = [&](const std::string& name) {
            if (!listing.has(name))
                return py::Value();
            m_builder.layout.files[m_builder.expect(name)].onlyForResuming = true;
            return m_builder.loadTorch(m_builder.expect(name));
        };
        const std::string optimizer =
            listing.has("optimizer.pt") ? "optimizer.pt" : nameForModel("optimizer.bin", modelNumberIn(listing.chosen));
        if (const py::Value root = load(optimizer); isOptimizerStateDict(root))
            m_optimizer = {m_builder.expect(optimizer), root};
        if (m_builder.layout.trainer)
            return;
        if (listing.has("scheduler.pt"))
            m_state.scheduler = load("scheduler.pt");
        if (listing.has(trainerStateFile))
            m_builder.parse(m_builder.expect("trainer_state.json"), [&](const ByteSource& source) {
                m_state.step =
                    fromJson<std::optional<Index>>(parseJson(source.location().readText(), "the state")["global_step"]);
            });
    }

    using ShapesByName = std::unordered_map<std::string_view, const Shape*>;

    /// An entry "optimizer.ROLE.NAME".
    struct Moment {
        FileId file;
        std::string_view role;
        std::string_view owner;
        const py::TensorView& view;
    };

    /// Returns nothing unless the model has that tensor.
    static std::optional<Moment> momentOf(FileId file, std::string_view name, const py::Value& value,
                                          const ShapesByName& shapes) {
        const std::size_t dot = name.find('.', momentPrefix.size());
        if (!name.starts_with(momentPrefix) || dot == std::string::npos || !value.isTensor())
            return std::nullopt;
        const Moment moment{file, name.substr(momentPrefix.size(), dot - momentPrefix.size()), name.substr(dot + 1),
                            value.tensor()};
        const auto owner = shapes.find(moment.owner);
        const bool fits = owner != shapes.end() && *owner->second == moment.view.shape && role::isMoment(moment.role);
        return fits ? std::optional(moment) : std::nullopt;
    }

    void addEntries() {
        ShapesByName shapes;
        for (const Source& source : m_sources)
            for (const auto& [name, value] : source.entries)
                if (value.isTensor())
                    shapes.emplace(name, &value.tensor().shape);
        std::unordered_map<std::string, std::string> tiedTo;
        for (const std::vector<std::string>& tie : m_ownMetadata.ties)
            for (std::size_t i = 1; i < tie.size(); ++i)
                if (shapes.contains(tie[0]) && shapes.contains(tie[i]) && tie[i] != tie[0])
                    tiedTo.emplace(tie[i], tie[0]);
        std::vector<Moment> moments;
        for (const Source& source : m_sources) {
            NamedValues weights;
            for (const auto& [name, value] : source.entries) {
                if (const std::optional<Moment> moment = momentOf(source.file, name, value, shapes))
                    moments.push_back(*moment);
                else if (!tiedTo.contains(name))
                    weights.emplace_back(name, value);
            }
            addWeights(m_builder, m_builder.tensors, source.file, weights);
            std::ranges::move(weights, std::back_inserter(m_optimizer.module));
        }
        for (const Source& source : m_sources)
            for (const auto& [name, value] : source.entries)
                if (const auto tie = tiedTo.find(name); tie != tiedTo.end())
                    addTiedCopy(source.file, name, tie->second, value.tensor());
        for (const Moment& moment : moments) {
            Tensor& tensor = m_builder.tensors.obtain(std::string(moment.owner), moment.view.shape);
            tensor.kind = TensorKind::Trainable;
            addFull(tensor, moment.role, moment.view.dtype, m_builder.placementOf(moment.file, moment.view));
        }
    }

    /// The copy becomes a replica, so that a later change to it is noticed.
    void addTiedCopy(FileId file, const std::string& alias, const std::string& name, const py::TensorView& view) {
        Tensor& tensor = m_builder.tensors.obtain(name, view.shape);
        m_builder.tensors.addAlias(alias, tensor);
        bool isKnown = false;
        if (const Content* weight = tensor.find(role::weight))
            weight->replicas.front().front().placement.forEachPiece([&](const Piece& piece) {
                isKnown = piece.address.file == file && piece.address.record == view.storage->record;
            });
        if (!isKnown)
            addFull(tensor, role::weight, view.dtype, m_builder.placementOf(file, view));
    }

    void addOptimizer() {
        if (!m_builder.options.names.empty())
            m_optimizer.names = parseGroupNames(m_builder.options.names);
        addGroups(m_builder, addOptimizerState(m_builder, m_builder.tensors, m_optimizer));
    }

    /// One rank's file does not say whether it holds all of the model.
    void reportOtherRanks() {
        const std::string& name = m_builder.listing.chosen;
        if (!namesOneRank(name))
            return;
        std::vector<std::string> others;
        for (const auto& [other, path] : m_builder.listing.files)
            if (other != name && withoutRank(other) == withoutRank(name))
                others.push_back(other);
        if (!others.empty())
            m_builder.report(
                {.severity = Severity::Warning,
                 .code = std::string(finding::unreadWeights),
                 .message = fmt::format("what other ranks saved beside {}: {}", name, joinFirst(others, 3)),
                 .file = name});
    }

    LayoutBuilder& m_builder;
    TrainingState& m_state;
    std::vector<Source> m_sources;
    UnshardedOptimizer m_optimizer;
    OwnMetadata m_ownMetadata;
    TorchDetails m_torch;
    bool m_holdsPieces = false;
    std::optional<Index> m_indexedBytes;
};

} // namespace

bool recognisesFolder(const Listing& listing) {
    return !mainFileOf(listing).empty();
}

bool recognisesSafetensors(const Listing& listing) {
    const std::string start = firstBytesOf(listing);
    return startsSafetensors(start) || (listing.chosen.ends_with(".safetensors") && !startsTorchFile(start));
}

bool recognisesTorch(const Listing& listing) {
    return isCheckpointFileName(listing.chosen) || startsTorchFile(firstBytesOf(listing));
}

void read(LayoutBuilder& builder) {
    Reader(builder).run();
    if (builder.layout.format == "huggingface")
        builder.layout.format = builder.layout.flavour.starts_with("torch") ? "torch" : "safetensors";
}

} // namespace shardscope::consolidated
