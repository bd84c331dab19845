#pragma once

// These are DeepSpeed's names for files, experts and pipeline layers, and its round-robin order of parameters.

#include "engine/formats/common/format.h"

namespace shardscope::deepspeed {

std::string modelFileName(int modelRank);
std::string rankModelFileName(int dataRank, int modelRank);
std::string shardFileName(bool bf16, int dataRank, int modelRank);
/// `tensorRank` is empty if the pipeline has no model axis.
std::string layerFileName(int layer, std::optional<int> tensorRank);
/// `layer` is empty for releases that keep an expert of all layers in one file.
std::string expertFileName(std::optional<int> layer, int expert, int modelRank);
std::string sideFileName(int rank);
/// DeepSpeed finds the ranks of an optimizer group of experts by this name.
std::string expertGroupName(int ep);

/// The DeepSpeed files of a folder, by the numbers in their names.
struct Inventory {
    using Numbers = std::set<std::vector<int>>;
    Numbers models;
    Numbers rankModels;
    Numbers shards;
    Numbers bf16Shards;
    Numbers oldShards;
    Numbers layers;
    Numbers layersWithoutAxis;
    Numbers experts;
    Numbers oldExperts;
    Numbers expertOptimizers;
    Numbers sideFiles;
    std::vector<std::string> names;

    explicit Inventory(const Listing& listing);
};

/// The parts of "LAYER.deepspeed_moe.experts.deepspeed_experts.NUMBER.REST".
struct ExpertName {
    /// This is the text before the number.
    std::string layer;
    int number = 0;
    /// This starts at the dot after the number.
    std::string rest;
    std::string with(int other) const { return layer + std::to_string(other) + rest; }
};
std::optional<ExpertName> expertNameOf(const std::string& name);

/// The parts of "NUMBER.KEY" or "tied_modules.TIE.KEY".
struct LayerName {
    std::optional<int> number;
    std::string tie;
    std::string key;
};
std::optional<LayerName> layerNameOf(const std::string& name);
std::string tiedName(const std::string& tie, const std::string& key);

/// Maps each place in the flat group to the parameter's place in the user's group.
std::vector<std::size_t> roundRobinOrder(std::size_t count, std::size_t partitions);

} // namespace shardscope::deepspeed
