#pragma once

// A quantity is what can be drawn or summed: a role of a tensor, or values derived from two of its roles.

#include "engine/layout/tensor_reader.h"
#include "engine/messages/analysis.h"

namespace shardscope {

/// Points into a Layout, which must outlive it.
struct Quantity {
    enum class Kind : std::uint8_t { Stored, Update, MasterMinusWeight };

    Kind kind = Kind::Stored;
    /// A role, or one of `quantity_name`.
    std::string name;
    const Tensor* tensor = nullptr;
    /// The role itself, or exp_avg, or the master. Its pieces tell which rank and file an element belongs to.
    const Content* content = nullptr;
    /// exp_avg_sq or the weight, for a derived quantity.
    const Content* second = nullptr;
    float eps = 0;
    /// As in Values::replica; only for a stored quantity.
    std::optional<std::size_t> replica;
};

/// The tensor's roles that hold real numbers, then the quantities that can be derived from them.
std::vector<std::string> quantitiesOf(const Tensor& tensor);
/// An empty name gives the most exact weights, or else the first role.
std::optional<Quantity> findQuantity(const Layout& layout, const Tensor& tensor, std::string_view name);
/// As findQuantity(), but refuses with the names that the tensor has.
Quantity requireQuantity(const Layout& layout, const Tensor& tensor, std::string_view name);

/// By name or alias; refuses a name that the checkpoint does not have.
const Tensor& requireTensor(const Layout& layout, std::string_view name);
/// Makes the quantity that of one replica, which must exist.
void chooseReplica(Quantity& quantity, std::optional<Index> replica);
/// The same quantity of a tensor of another checkpoint, to subtract. A master and a weight stand in for each other.
Quantity counterpartOf(const Quantity& quantity, const Layout& other, const Tensor* tensor);

/// A number among the hyperparameters of the tensor's group, such as "eps".
std::optional<double> hyperparameterOf(const Layout& layout, const Tensor& tensor, std::string_view key);
/// The group's eps, or Adam's default.
float epsOf(const Layout& layout, const Tensor& tensor);

/// A derived quantity's values from those of its two roles. `out` may be `first`.
void deriveQuantity(const Quantity& quantity, std::span<const float> first, const float* second, float* out);

/// Reads quantities as floats. One per thread. Elements that no readable piece holds are an error, never zeros.
class QuantityReader {
public:
    explicit QuantityReader(SourceFiles& files) : m_reader(files) {}

    /// A range of the flattened tensor.
    void read(const Quantity& quantity, Range range, float* out);
    /// A box, in row-major order.
    void read(const Quantity& quantity, const Box& box, float* out);

private:
    TensorReader m_reader;
    std::vector<float> m_second;
};

/// Reads a range of a tensor's quantities. A role that several of them need is read once. One per thread.
class ChunkReader {
public:
    explicit ChunkReader(SourceFiles& files) : m_reader(files) {}

    void moveTo(Range range, std::optional<std::size_t> replica = {});
    /// Valid until the next moveTo().
    std::span<const float> read(const Tensor& tensor, const Content& content);
    /// A derived quantity is valid until the next one is read.
    std::span<const float> read(const Quantity& quantity);

private:
    TensorReader m_reader;
    Range m_range;
    std::optional<std::size_t> m_replica;
    std::vector<const Content*> m_loaded;
    std::vector<std::vector<float>> m_buffers;
    std::vector<float> m_derived;
};

} // namespace shardscope
