#include "engine/analysis/values/quantity.h"

#include "engine/support/text.h"
#include "kernels/statistics.h"

namespace shardscope {
namespace {

const Content* numbersOf(const Tensor& tensor, std::string_view role) {
    const Content* content = tensor.find(role);
    return content && canConvert(content->dtype, DType::F32) ? content : nullptr;
}

} // namespace

std::vector<std::string> quantitiesOf(const Tensor& tensor) {
    std::vector<std::string> names;
    for (const Content& content : tensor.contents)
        if (canConvert(content.dtype, DType::F32))
            names.push_back(content.role);
    if (numbersOf(tensor, role::expAvg) && numbersOf(tensor, role::expAvgSq))
        names.emplace_back(quantity_name::update);
    if (numbersOf(tensor, role::master) && numbersOf(tensor, role::weight))
        names.emplace_back(quantity_name::masterMinusWeight);
    return names;
}

std::optional<Quantity> findQuantity(const Layout& layout, const Tensor& tensor, std::string_view name) {
    if (name.empty() && !tensor.contents.empty())
        name = tensor.bestWeights() ? tensor.bestWeights()->role : tensor.contents.front().role;
    Quantity quantity{.name = std::string(name), .tensor = &tensor, .content = numbersOf(tensor, name)};
    if (quantity.content)
        return quantity;
    if (name == quantity_name::update) {
        quantity.content = numbersOf(tensor, role::expAvg);
        quantity.second = numbersOf(tensor, role::expAvgSq);
        quantity.eps = epsOf(layout, tensor);
    } else if (name == quantity_name::masterMinusWeight) {
        quantity.content = numbersOf(tensor, role::master);
        quantity.second = numbersOf(tensor, role::weight);
    }
    return quantity.content && quantity.second ? std::optional(quantity) : std::nullopt;
}

Quantity requireQuantity(const Layout& layout, const Tensor& tensor, std::string_view name) {
    if (std::optional<Quantity> quantity = findQuantity(layout, tensor, name))
        return *quantity;
    const std::vector<std::string> names = quantitiesOf(tensor);
    if (names.empty())
        refuse("{} holds no real numbers that can be read", tensor.name);
    refuse("{} has no {}; it has {}", tensor.name, name, join(names, ", "));
}

const Tensor& requireTensor(const Layout& layout, std::string_view name) {
    const Tensor* tensor = layout.find(name);
    if (!tensor)
        refuse("no tensor is called {}; `shardscope inspect` lists them", name);
    return *tensor;
}

void chooseReplica(Quantity& quantity, std::optional<Index> replica) {
    if (!replica)
        return;
    const Index replicas = quantity.second ? 1 : std::max<Index>(std::ssize(quantity.content->replicas), 1);
    if (*replica < 0 || *replica >= replicas)
        refuse("the {} of {} has {}, counted from 0", quantity.name, quantity.tensor->name,
               counted(replicas, "replica"));
    quantity.replica = *replica;
}

Quantity counterpartOf(const Quantity& quantity, const Layout& other, const Tensor* tensor) {
    if (!tensor)
        refuse("the other checkpoint has no {}", quantity.tensor->name);
    if (tensor->shape != quantity.tensor->shape)
        refuse("{} has the shape {} here and {} in the other checkpoint", tensor->name,
               formatShape(quantity.tensor->shape), formatShape(tensor->shape));
    const bool standsIn =
        (quantity.name == role::master || quantity.name == role::weight) && !tensor->find(quantity.name);
    const std::optional<Quantity> found =
        findQuantity(other, *tensor, standsIn && tensor->bestWeights() ? "" : quantity.name);
    if (!found)
        refuse("{} has no {} in the other checkpoint", tensor->name, quantity.name);
    return *found;
}

std::optional<double> hyperparameterOf(const Layout& layout, const Tensor& tensor, std::string_view key) {
    const std::vector<ParameterGroup>& groups = layout.state.groups;
    if (!tensor.group || std::cmp_greater_equal(*tensor.group, groups.size()))
        return std::nullopt;
    return py::scalarOf(groups[*tensor.group].hyperparameters[key]);
}

float epsOf(const Layout& layout, const Tensor& tensor) {
    return static_cast<float>(hyperparameterOf(layout, tensor, "eps").value_or(1e-8));
}

void deriveQuantity(const Quantity& quantity, std::span<const float> first, const float* second, float* out) {
    if (quantity.name == quantity_name::update)
        kernels::adamUpdate(first, second, quantity.eps, out);
    else
        std::transform(first.begin(), first.end(), second, out, std::minus<>());
}

void QuantityReader::read(const Quantity& quantity, const Box& box, float* out) {
    m_reader.read({*quantity.tensor, *quantity.content, quantity.replica}, box, DType::F32,
                  reinterpret_cast<std::byte*>(out));
    if (quantity.second) {
        m_second.resize(elementsOf(box.size));
        m_reader.read({*quantity.tensor, *quantity.second}, box, DType::F32,
                      reinterpret_cast<std::byte*>(m_second.data()));
        deriveQuantity(quantity, {out, m_second.size()}, m_second.data(), out);
    }
}

void ChunkReader::moveTo(Range range, std::optional<std::size_t> replica) {
    m_range = range;
    m_replica = replica;
    m_loaded.clear();
}

std::span<const float> ChunkReader::read(const Tensor& tensor, const Content& content) {
    const std::size_t slot = std::ranges::find(m_loaded, &content) - m_loaded.begin();
    if (slot == m_buffers.size())
        m_buffers.emplace_back();
    if (slot == m_loaded.size()) {
        m_buffers[slot].resize(std::max<std::size_t>(m_buffers[slot].size(), m_range.size()));
        m_reader.read({tensor, content, m_replica}, m_range, m_buffers[slot].data());
        m_loaded.push_back(&content);
    }
    return std::span(m_buffers[slot]).first(m_range.size());
}

std::span<const float> ChunkReader::read(const Quantity& quantity) {
    const std::span<const float> first = read(*quantity.tensor, *quantity.content);
    if (!quantity.second)
        return first;
    m_derived.resize(std::max(m_derived.size(), first.size()));
    deriveQuantity(quantity, first, read(*quantity.tensor, *quantity.second).data(), m_derived.data());
    return std::span(m_derived).first(first.size());
}

} // namespace shardscope
