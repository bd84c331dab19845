#pragma once

// A pickle's content is inert data. Nothing here is ever called or imported.

#include "engine/shapes/dtype.h"
#include "engine/shapes/region.h"
#include "engine/storage/location.h"
#include "engine/support/json.h"

#include <memory>
#include <string>
#include <variant>

namespace shardscope::py {

struct Node;
struct TensorView;
class Value;
using List = std::vector<Value>;
using Items = std::vector<std::pair<Value, Value>>;

// clang-format off
enum class Kind : std::uint8_t {
    None, Bool, Int, Float,
    BigInt,        ///< `text` holds the little-endian bytes.
    String, Bytes, ///< `text` holds the content.
    Tuple, List,   ///< `elements` holds the content.
    Dict,          ///< `items` holds the content.
    Global,        ///< `text` is "module\nname".
    Object,        ///< `callable` is applied to `arguments`, and then gets `elements`, `items` and `state`.
    Storage,       ///< `tensor->storage` holds the content.
    Tensor,        ///< `tensor` is the view, and the node is also the Object that rebuilds it.
    BackReference, ///< Closes a cycle. It is opaque to readers, and `target` does not keep its node alive.
};
// clang-format on

/// Copies share their node, as Python references do. Accessors throw an Error that names what they found instead.
class Value {
public:
    Value() = default;
    Value(bool value) : m_value(value) {}
    template <std::integral T>
    Value(T value) : m_value(static_cast<Index>(value)) {}
    Value(double value) : m_value(value) {}
    Value(const char* text) : Value(std::string(text)) {}
    Value(std::string text);
    explicit Value(std::shared_ptr<Node> node) : m_value(std::move(node)) {}

    Kind kind() const;
    bool isNone() const { return m_value.index() == 0; }
    bool isNumber() const { return kind() == Kind::Int || kind() == Kind::Float; }
    bool isString() const { return kind() == Kind::String; }
    bool isTensor() const { return kind() == Kind::Tensor; }
    /// A mapping is a dict, an OrderedDict or a defaultdict.
    bool isMapping() const;
    bool isSequence() const { return kind() == Kind::List || kind() == Kind::Tuple; }

    /// Returns Python's truth value for None, numbers, strings and containers.
    bool truth() const;
    /// Also accepts a bool, a float without a fraction and an int enum.
    Index integer() const;
    double number() const;
    const std::string& string() const;
    /// Accepts a list, a tuple or a torch.Size.
    const List& elements() const;
    const Items& items() const;
    const TensorView& tensor() const;
    Shape shape() const;
    /// Returns "module.name" of a Global or of an Object's class, and nothing for other kinds.
    std::string className() const;

    /// Returns a mapping's entry or an object's attribute, or null if there is none.
    const Value* find(std::string_view key) const;
    /// Returns None for an absent key.
    const Value& operator[](std::string_view key) const;
    /// Throws for an absent key.
    const Value& at(std::string_view key) const;
    /// Returns a shallow copy of this mapping or object, with one entry or attribute replaced or appended.
    Value with(std::string_view key, Value value) const;
    /// Returns a shallow copy of this mapping without the keys.
    Value without(const std::vector<std::string_view>& keys) const;

    /// None, bools and numbers have no node.
    Node* node() const;

private:
    [[noreturn]] void mismatch(std::string_view expected) const;

    std::variant<std::monostate, bool, Index, double, std::shared_ptr<Node>> m_value;
};

/// The bytes behind tensors: a record of a torch.save file, or a small literal.
struct Storage {
    std::string key;
    /// An untyped storage counts as U8.
    DType dtype = DType::U8;
    Index bytes = 0;
    /// This indexes File::records, and is -1 until the storage has a place in a file.
    std::int32_t record = -1;
    /// The bytes are in this file at `offset`, or else in `literal`.
    std::shared_ptr<const Location> file;
    Index offset = 0;
    std::optional<std::uint32_t> crc;
    std::optional<std::string> literal;
};

struct TensorView {
    std::shared_ptr<Storage> storage;
    DType dtype = DType::F32;
    /// The offset and the strides count elements.
    Index offset = 0;
    Shape shape;
    Shape strides;
    bool contiguous() const;
};

struct Node {
    /// The fields that only objects, tensors and back references need.
    struct Call {
        Value callable;
        Value arguments;
        /// Only NEWOBJ_EX has keywords.
        Value keywords;
        /// A new object is made by `cls.__new__` rather than by calling `callable`.
        bool isNew = false;
        std::optional<Value> state;
        std::optional<TensorView> tensor;
        std::weak_ptr<Node> target;
    };

    Kind kind = Kind::None;
    /// The parser measures the tree below, and counts repeated references each time. Both are 0 until then.
    std::int16_t depth = 0;
    Index weight = 0;
    std::string text;
    List elements;
    Items items;
    std::unique_ptr<Call> call;
};

Value makeNode(Kind kind, std::string text = {});
Value makeTuple(List elements);
Value makeList(List elements);
Value makeDict(Items items = {});
Value makeOrderedDict(Items items);
Value makeGlobal(std::string_view module, std::string_view name);
/// Makes the object that `callable(*arguments)` would give.
Value makeCall(Value callable, List arguments);
/// Makes an instance of a plain class. `state` is usually the dict of its attributes, and None gives it none.
Value makeInstance(std::string_view module, std::string_view name, Value state);
Value makeSize(const Shape& shape);
/// Makes a contiguous view of `storage`.
Value makeTensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, Index offset = 0);
/// Makes a tensor that carries its bytes with it.
Value makeLiteralTensor(DType dtype, const Shape& shape, std::string bytes);
/// Objects become dicts and arrays lists.
Value fromJson(const Json& json);

/// Returns a number, or reads the value of a tensor with one element from its file.
std::optional<double> scalarOf(const Value& value);
/// Reads all bytes of a small storage.
std::string contentOf(const Storage& storage);
/// Objects show their class, and tensors their type and shape. The description is cut after `budget` values.
Json describe(const Value& value, Index budget = 20'000);

} // namespace shardscope::py
