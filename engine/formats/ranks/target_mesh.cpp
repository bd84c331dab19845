#include "engine/formats/ranks/target_mesh.h"

#include "engine/support/text.h"

#include <algorithm>

namespace shardscope::ranks {
namespace {

/// A loaded DTensor finds its process groups by name, and PyTorch numbers them as it makes them. The default group is
/// 0, so these are the names if the mesh is the first thing that the job makes.
std::vector<std::string> firstGroupsOf(const Mesh& mesh) {
    if (mesh.shape.size() == 1)
        return {"0"};
    if (mesh.shape.size() > 2 || std::ranges::count(mesh.shape, 1) > 0)
        return {};
    return {std::to_string(1 + mesh.coordinate[1]), std::to_string(1 + mesh.shape[1] + mesh.coordinate[0])};
}

std::size_t dataDimensionsOf(const Mesh& mesh) {
    return mesh.shape.size() - (hasTensorDimension(mesh) ? 1 : 0);
}

} // namespace

bool hasTensorDimension(const Mesh& mesh) {
    return !mesh.names.empty() && (mesh.names.back() == "tp" || mesh.names.back().starts_with("tensor"));
}

std::string describeMesh(const Mesh& mesh) {
    std::vector<std::string> sizes;
    for (const Index size : mesh.shape)
        sizes.push_back(std::to_string(size));
    return join(sizes, " x ") + (mesh.names.empty() ? "" : " (" + join(mesh.names, ", ") + ")");
}

TargetMesh::TargetMesh(const Details& details, int dp, int tp) : m_details(details) {
    const Mesh& saved = details.widest.mesh;
    const std::size_t dataDimensions = dataDimensionsOf(saved);
    if (tp > 1 && (!hasTensorDimension(saved) || details.fsdpVersion == 1))
        refuse(
            "--tp: only FSDP2 files whose mesh has a dimension 'tp' say how their job cuts each tensor; give --tp 1");
    if (dataDimensions > 2 || (dataDimensions == 0 && !saved.shape.empty() && dp > 1))
        refuse("the job's mesh of {} does not show what it would be at --dp {}; --format dcp loads on any mesh",
               describeMesh(saved), dp);
    m_hasTensorDimension = tp > 1 || (dataDimensions == 0 && !saved.shape.empty());
    m_knowsGroups = !saved.shape.empty() && !saved.groups.empty() && saved.groups == firstGroupsOf(saved);
    const auto add = [&](Index size, std::size_t savedDimension) {
        m_mesh.shape.push_back(size);
        if (!saved.names.empty())
            m_mesh.names.push_back(saved.names[savedDimension]);
    };
    // As in verl, the size of a replica stays while there are more ranks than that. FSDP1 gathers through the groups
    // that the files name, so wrong ones would scramble the weights.
    const Index shares = dataDimensions == 2 ? saved.shape[1] : dp;
    const bool isHybrid = dp > shares && dp % shares == 0 && (m_knowsGroups || details.fsdpVersion != 1);
    if (isHybrid)
        add(dp / shares, 0);
    m_shardDimension = m_mesh.shape.size();
    if (dataDimensions > 0)
        add(isHybrid ? shares : dp, dataDimensions - 1);
    if (m_hasTensorDimension)
        add(tp, dataDimensions);
    if (saved.shape.empty())
        m_mesh = {{dp}, {"fsdp"}};
}

Mesh TargetMesh::seenBy(int rank) const {
    Mesh mesh = m_mesh;
    mesh.coordinate = unflatten(rank, mesh.shape);
    if (m_knowsGroups || mesh.shape.size() == 1)
        mesh.groups = firstGroupsOf(mesh);
    // FSDP2 uses no group of a loaded tensor. Anything that did would fail on this name, and not use a wrong group.
    mesh.groups.resize(mesh.shape.size(), "unknown");
    return mesh;
}

Mesh TargetMesh::partOf(int rank, const std::vector<std::size_t>& dimensions) const {
    const Mesh entire = seenBy(rank);
    Mesh part;
    for (const std::size_t dimension : dimensions) {
        part.shape.push_back(entire.shape[dimension]);
        part.coordinate.push_back(entire.coordinate[dimension]);
        part.groups.push_back(entire.groups[dimension]);
        if (!entire.names.empty())
            part.names.push_back(entire.names[dimension]);
    }
    return part;
}

TargetMesh::Spread TargetMesh::spreadOf(const std::string& name, const Shape& shape, const Sharding& saved) const {
    const Mesh& widest = m_details.widest.mesh;
    const std::size_t dataDimensions = saved.isPlain() ? 1 : dataDimensionsOf(saved.mesh);
    const bool isOnDataDimensions =
        saved.isPlain() || dataDimensions == 0 ||
        (dataDimensions == dataDimensionsOf(widest) &&
         std::equal(saved.mesh.shape.begin(),
                    saved.mesh.shape.begin() + std::ssize(widest.shape) - (hasTensorDimension(widest) ? 1 : 0),
                    widest.shape.begin()) &&
         (dataDimensions == 1 || saved.cuts.front().axis < 0));
    if (!isOnDataDimensions)
        refuse("{} is cut on a mesh of {}, which is not how FSDP cuts; --format dcp loads on any mesh", name,
               describeMesh(saved.mesh));
    Spread spread;
    const auto add = [&](std::size_t dimension, MeshCut cut) {
        spread.dimensions.push_back(dimension);
        spread.cuts.push_back(cut);
    };
    const bool isTensorParallel = m_hasTensorDimension && hasTensorDimension(saved.mesh);
    if (dataDimensions > 0 || !isTensorParallel) {
        int axis = shape.empty() || dataDimensions == 0 ? -1
                   : saved.isPlain()                    ? 0
                                                        : saved.cuts[dataDimensions - 1].axis;
        // FSDP2 pads only the first axis. verl moves on to the first one that divides evenly.
        if (axis > 0 && shape[axis] % shares() != 0) {
            const auto even = std::ranges::find_if(shape, [&](Index size) { return size % shares() == 0; });
            axis = even == shape.end() ? 0 : static_cast<int>(even - shape.begin());
        }
        if (m_shardDimension > 0)
            add(0, {});
        const bool isStrided = isTensorParallel && axis >= 0 && saved.cuts.back().axis == axis;
        add(m_shardDimension, {axis, isStrided ? m_mesh.shape.back() * saved.cuts.back().splitFactor : 1});
    }
    if (isTensorParallel)
        add(m_mesh.shape.size() - 1, saved.cuts.back());
    return spread;
}

} // namespace shardscope::ranks
