#pragma once

// What a pickle holds, as inert data. Nothing here is ever called or imported.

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
    String, Bytes, ///< `text`.
    Tuple, List,   ///< `elements`.
    Dict,          ///< `items`.
    Global,        ///< `text` is "module\nname".
    Object,        ///< `callable` applied to `arguments`, then `elements` appended, `items` set and `state` built.
    Storage,       ///< `tensor->storage`.
    Tensor,        ///< `tensor`, and the Object that rebuilds it.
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
    /// A dict, OrderedDict or defaultdict.
    bool isMapping() const;
    bool isSequence() const { return kind() == Kind::List || kind() == Kind::Tuple; }

    /// Python's truth value, for None, numbers, strings and containers.
    bool truth() const;
    /// Also takes a bool, a whole float and an int enum.
    Index integer() const;
    double number() const;
    const std::string& string() const;
    /// Of a list, a tuple or a torch.Size.
    const List& elements() const;
    const Items& items() const;
    const TensorView& tensor() const;
    Shape shape() const;
    /// "module.name" of a Global, or of an Object's class; otherwise empty.
    std::string className() const;

    /// A mapping's entry or an object's attribute; nullptr if there is none.
    const Value* find(std::string_view key) const;
    /// As find(), but None if there is none.
    const Value& operator[](std::string_view key) const;
    /// As find(), but an absent key is an error.
    const Value& at(std::string_view key) const;
    /// A shallow copy of this mapping or object with one entry or attribute replaced or appended.
    Value with(std::string_view key, Value value) const;
    /// A shallow copy of this mapping without the keys.
    Value without(const std::vector<std::string_view>& keys) const;

    /// Null for None, bools and numbers.
    Node* node() const;

private:
    [[noreturn]] void mismatch(std::string_view expected) const;

    std::variant<std::monostate, bool, Index, double, std::shared_ptr<Node>> m_value;
};

/// The bytes behind tensors: a record of a torch.save file, or a small literal.
struct Storage {
    std::string key;
    /// U8 for an untyped storage.
    DType dtype = DType::U8;
    Index bytes = 0;
    /// Index into File::records; -1 until the storage has a place in a file.
    std::int32_t record = -1;
    /// Where the bytes can be read: a file and an offset, or else `literal`.
    std::shared_ptr<const Location> file;
    Index offset = 0;
    std::optional<std::uint32_t> crc;
    std::optional<std::string> literal;
};

struct TensorView {
    std::shared_ptr<Storage> storage;
    DType dtype = DType::F32;
    /// In elements, as are the strides.
    Index offset = 0;
    Shape shape;
    Shape strides;
    bool contiguous() const;
};

struct Node {
    /// What only objects, tensors and back references need.
    struct Call {
        Value callable;
        Value arguments;
        /// Of NEWOBJ_EX.
        Value keywords;
        /// Made by `cls.__new__` rather than by calling `callable`.
        bool isNew = false;
        std::optional<Value> state;
        std::optional<TensorView> tensor;
        std::weak_ptr<Node> target;
    };

    Kind kind = Kind::None;
    /// The parser's measures of the tree below, with repeated references counted each time; 0 until measured.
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
Value makeSet(List elements);
Value makeGlobal(std::string_view module, std::string_view name);
/// `callable(*arguments)`.
Value makeCall(Value callable, List arguments);
/// An instance of a plain class; `state` is usually the dict of its attributes, and None gives it none.
Value makeInstance(std::string_view module, std::string_view name, Value state);
Value makeSize(const Shape& shape);
/// A contiguous view of `storage`.
Value makeTensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, Index offset = 0);
/// A tensor that carries its bytes with it.
Value makeLiteralTensor(DType dtype, const Shape& shape, std::string bytes);
/// Objects become dicts and arrays lists.
Value fromJson(const Json& json);

/// A number, or the value of a tensor with one element, which is read from its file.
std::optional<double> scalarOf(const Value& value);
/// The bytes of a small storage.
std::string contentOf(const Storage& storage);
/// For people and scripts: objects show their class, tensors their type and shape. Cut after `budget` values.
Json describe(const Value& value, Index budget = 20'000);

} // namespace shardscope::py
