#include "engine/formats/registry.h"

#include "engine/formats/consolidated/consolidated.h"
#include "engine/formats/dcp/dcp.h"
#include "engine/formats/dcp/pieces.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/deepspeed/names.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/ort/ort.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/formats/universal/universal.h"
#include "engine/support/text.h"

namespace shardscope {

const std::vector<Format>& formats() {
    const auto deepSpeedOptions = [] {
        return std::vector<std::string_view>{
            "dp",   "tp", "pp", "ep", "zero_stage", "sub_group_size", "max_group_size", "partition", "mics_shard_size",
            "plain"};
    };
    const auto megatronOptions = [] {
        return std::vector<std::string_view>{"dp", "tp", "pp", "ep", "partition", "transformer_impl"};
    };
    static const std::vector<Format> all{
        {"universal", "DeepSpeed universal", universal::recognises, universal::read, universal::write,
         deepSpeedOptions()},
        {megatron::distFormat, "Megatron torch_dist", megatron::recognisesDist, megatron::readDist, megatron::writeDist,
         megatronOptions()},
        {megatron::torchFormat, "Megatron torch", megatron::recognisesTorch, megatron::readTorch, megatron::writeTorch,
         megatronOptions()},
        {"dcp", "PyTorch DCP", dcp::recognises, dcp::read, dcp::write, {"dp"}},
        {"dcp-safetensors",
         "PyTorch DCP in safetensors",
         dcp::recognisesPieces,
         dcp::readPieces,
         dcp::writePieces,
         {"dp"}},
        {"ort", "ONNX Runtime", ort::recognises, ort::read, ort::write, {"dp"}},
        {"deepspeed", "DeepSpeed", deepspeed::recognises, deepspeed::read, deepspeed::write, deepSpeedOptions()},
        {fsdpFullFormat, "FSDP's full state", recognisesFsdpFull, consolidated::read, writeFullState, {"dp"}},
        {plainFormat, "One process or DDP", recognisesPlain, consolidated::read, writeFullState, {"dp"}},
        // It is read as any torch.save file.
        {lightning::fileFormat,
         "Lightning's single file",
         [](const Listing&) { return false; },
         nullptr,
         lightning::write,
         {"dp"}},
        {ranks::verlFormat, "verl's FSDP files", ranks::recognisesVerl, ranks::read, ranks::write, {"dp", "tp"}},
        {"huggingface", "Hugging Face folders", consolidated::recognisesFolder, consolidated::read,
         consolidated::writeFolder},
        {ranks::llamaFormat, "Llama's consolidated.NN.pth", ranks::recognisesLlama, ranks::read, ranks::write, {"tp"}},
        {ranks::seriesFormat,
         "torch.save files of ranks",
         ranks::recognisesSeries,
         ranks::read,
         ranks::write,
         {"dp", "tp"}},
        {"safetensors", "safetensors", consolidated::recognisesSafetensors, consolidated::read,
         consolidated::writeSafetensors},
        {"torch", "torch.save files", consolidated::recognisesTorch, consolidated::read, consolidated::writeTorch},
    };
    return all;
}

const Format* formatOf(const Listing& listing) {
    const auto found =
        std::ranges::find_if(formats(), [&](const Format& format) { return format.recognises(listing); });
    return found == formats().end() ? nullptr : &*found;
}

const Format& formatNamed(std::string_view name) {
    const auto found = std::ranges::find(formats(), name, &Format::name);
    if (found == formats().end())
        refuse("there is no format '{}'", name);
    return *found;
}

bool isSharded(const Format& format) {
    return !format.isConsolidated() && !isFullState(format.name);
}

Location enclosingCheckpoint(const Location& path) {
    return universal::enclosing(path);
}

bool isSaveOfOurs(const Listing& listing) {
    return listing.has(deepspeed::sideFileName(0));
}

std::string describeForeign(const Listing& listing) {
    constexpr std::pair<std::string_view, std::string_view> endings[] = {
        {".ortcp", "ONNX Runtime's HDF5 checkpoint"},
        {".gguf", "a GGUF model"},
        {".onnx", "an ONNX model"},
        {".h5", "an HDF5 file"},
        {".msgpack", "a Flax checkpoint"},
        {"_CHECKPOINT_METADATA", "an Orbax checkpoint"},
        {".data-00000-of-00001", "a TensorFlow checkpoint"},
        {".nemo", "a NeMo archive, which must be unpacked first"}};
    for (const auto& [ending, description] : endings)
        for (const auto& [name, path] : listing.files)
            if (name.ends_with(ending) && (listing.chosen.empty() || listing.chosen == name))
                return fmt::format("{} ({})", description, name);
    return {};
}

} // namespace shardscope
