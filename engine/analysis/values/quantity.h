#pragma once

// A quantity is what can be drawn or summed: a role of a tensor, or values derived from two of its roles.

#include "engine/layout/tensor_reader.h"
#include "engine/messages/analysis.h"

namespace shardscope {

/// It points into a Layout, which must outlive it.
struct Quantity {
    /// The name is a role, or one of `quantity_name`.
    std::string name;
    const Tensor* tensor = nullptr;
    /// This is the role itself, or exp_avg or the master if derived. Its pieces tell each element's rank and file.
    const Content* content = nullptr;
    /// A derived quantity also reads exp_avg_sq or the weight.
    const Content* second = nullptr;
    float eps = 0;
    /// Only a stored quantity can name a replica; see Values::replica.
    std::optional<std::size_t> replica;
};

/// Lists the tensor's roles that hold real numbers, then the quantities that can be derived from them.
std::vector<std::string> quantitiesOf(const Tensor& tensor);
/// An empty name gives the most exact weights, or else the first role.
std::optional<Quantity> findQuantity(const Layout& layout, const Tensor& tensor, std::string_view name);
/// Works like findQuantity(), but refuses an unknown name and lists those that the tensor has.
Quantity requireQuantity(const Layout& layout, const Tensor& tensor, std::string_view name);

/// Finds a tensor by name or alias, and refuses a name that the checkpoint does not have.
const Tensor& requireTensor(const Layout& layout, std::string_view name);
/// Restricts the quantity to one replica, which must exist.
void chooseReplica(Quantity& quantity, std::optional<Index> replica);
/// Finds the same quantity in another checkpoint, to subtract. A master and a weight stand in for each other.
Quantity counterpartOf(const Quantity& quantity, const Layout& other, const Tensor* tensor);

/// Returns a number among the hyperparameters of the tensor's group, such as "eps".
std::optional<double> hyperparameterOf(const Layout& layout, const Tensor& tensor, std::string_view key);
/// Falls back on Adam's default if the group has no eps.
float epsOf(const Layout& layout, const Tensor& tensor);

/// Computes a derived quantity from the values of its two roles. `out` may be `first`.
void deriveQuantity(const Quantity& quantity, std::span<const float> first, const float* second, float* out);

/// Reads quantities as floats, on one thread. Elements that no readable piece holds are an error, never zeros.
class QuantityReader {
public:
    explicit QuantityReader(SourceFiles& files) : m_reader(files) {}

    /// Reads the box in row-major order.
    void read(const Quantity& quantity, const Box& box, float* out);

private:
    TensorReader m_reader;
    std::vector<float> m_second;
};

/// Reads a range of a tensor's quantities, on one thread. A role that several of them need is read once.
class ChunkReader {
public:
    explicit ChunkReader(SourceFiles& files) : m_reader(files) {}

    void moveTo(Range range, std::optional<std::size_t> replica = {});
    /// The result is valid until the next moveTo().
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

inline constexpr Index maxValuesPerRequest = Index{1} << 20;

/// Parses "3, 0:8", ":, -1" or "[2:4]" as Python does. An axis that is left out is taken entirely.
Box parseSlice(std::string_view text, const Shape& shape);

/// Returns the values in row-major order, exact whatever their type.
std::vector<Json> readBox(SourceFiles& files, const Quantity& quantity, const Box& box);

ValuesReply readValues(const Layout& layout, const ValuesRequest& request);

} // namespace shardscope
