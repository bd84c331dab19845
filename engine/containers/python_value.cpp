#include "engine/containers/python_value.h"

#include "engine/support/file.h"
#include "engine/support/text.h"

#include <cmath>

namespace shardscope::py {
namespace {

const Value none;

/// Finds an object's attributes. Classes with __slots__ give a pair of dicts.
const Value& attributesOf(const Node& node) {
    if (node.kind != Kind::Object || !node.call->state)
        return none;
    const Value& state = *node.call->state;
    if (state.kind() == Kind::Tuple && state.elements().size() == 2)
        return state.elements()[state.elements().front().isNone() ? 1 : 0];
    return state;
}

Value shallowCopy(const Node& node) {
    auto copy = std::make_shared<Node>(
        Node{.kind = node.kind, .text = node.text, .elements = node.elements, .items = node.items});
    if (node.call)
        copy->call = std::make_unique<Node::Call>(*node.call);
    return Value(std::move(copy));
}

bool isKey(const Value& value, std::string_view key) {
    return value.isString() && value.string() == key;
}

std::string labelOf(const Value& value) {
    if (value.isTensor())
        return fmt::format("tensor {} {}", nameOf(value.tensor().dtype), formatShape(value.tensor().shape));
    switch (value.kind()) {
    case Kind::Tuple:
        return "a tuple";
    case Kind::List:
        return "a list";
    case Kind::Dict:
        return "a dict";
    case Kind::Global:
    case Kind::Object:
        return value.className();
    case Kind::Bytes:
        return counted(std::ssize(value.node()->text), "byte");
    case Kind::BigInt:
        return fmt::format("an integer of {}", counted(std::ssize(value.node()->text), "byte"));
    case Kind::Storage:
        return "a storage";
    case Kind::BackReference:
        return "a reference to an enclosing value";
    default:
        return toText(describe(value)).substr(0, 60);
    }
}

class Describer {
public:
    explicit Describer(Index budget) : m_budget(budget) {}

    Json operator()(const Value& value) {
        --m_budget;
        if (value.isMapping())
            return members(value.items());
        switch (value.kind()) {
        case Kind::None:
            return {};
        case Kind::Bool:
            return value.truth();
        case Kind::Int:
            return value.integer();
        case Kind::Float:
            return value.number();
        case Kind::String:
            return value.string().substr(0, longestText);
        case Kind::Tuple:
        case Kind::List:
            return elements(value.elements());
        case Kind::Object:
            return object(value);
        default:
            if (value.isTensor() && value.tensor().storage->literal)
                if (const std::optional<double> number = scalarOf(value))
                    return *number;
            return "<" + labelOf(value) + ">";
        }
    }

private:
    static constexpr std::size_t longestText = 4096;

    Json elements(const List& values) {
        Json::Array array;
        for (std::size_t i = 0; i < values.size() && m_budget > 0; ++i)
            array.push_back((*this)(values[i]));
        if (array.size() < values.size())
            array.emplace_back(fmt::format("<{} more>", values.size() - array.size()));
        return array;
    }

    Json members(const Items& items) {
        Json::Object object;
        for (std::size_t i = 0; i < items.size() && m_budget > 0; ++i) {
            const Json key = (*this)(items[i].first);
            object.emplace_back(key.isString() ? key.string() : toText(key), (*this)(items[i].second));
        }
        if (object.size() < items.size())
            object.emplace_back("...", fmt::format("<{} more>", items.size() - object.size()));
        return object;
    }

    Json object(const Value& value) {
        const Node& node = *value.node();
        Json json = Json::Object{{"class", value.className()}};
        if (node.call->arguments.truth())
            json.set("arguments", (*this)(node.call->arguments));
        if (node.call->state)
            json.set("state", (*this)(*node.call->state));
        if (!node.elements.empty())
            json.set("elements", elements(node.elements));
        if (!node.items.empty())
            json.set("items", members(node.items));
        return json;
    }

    Index m_budget;
};

} // namespace

Value::Value(std::string text) : Value(makeNode(Kind::String, std::move(text))) {}

Node* Value::node() const {
    const auto* node = std::get_if<std::shared_ptr<Node>>(&m_value);
    return node ? node->get() : nullptr;
}

Kind Value::kind() const {
    return node() ? node()->kind : static_cast<Kind>(m_value.index());
}

void Value::mismatch(std::string_view expected) const {
    refuse("expected {}, found {}", expected, labelOf(*this));
}

bool Value::isMapping() const {
    if (kind() != Kind::Object)
        return kind() == Kind::Dict;
    const Node* callable = node()->call->callable.node();
    return !node()->items.empty() ||
           (callable && (callable->text == "collections\nOrderedDict" || callable->text == "collections\ndefaultdict"));
}

bool Value::truth() const {
    if (isMapping())
        return !items().empty();
    if (isSequence())
        return !elements().empty();
    if (isString())
        return !string().empty();
    return node() != nullptr || (!isNone() && number() != 0);
}

Index Value::integer() const {
    if (const auto* stored = std::get_if<Index>(&m_value))
        return *stored;
    if (kind() == Kind::Object && node()->call->arguments.isSequence()) {
        const List& arguments = node()->call->arguments.elements();
        if (arguments.size() == 1 && arguments.front().kind() == Kind::Int)
            return arguments.front().integer();
    }
    if (node() || isNone() || std::trunc(number()) != number() || std::abs(number()) >= 0x1p63)
        mismatch("an integer");
    return static_cast<Index>(number());
}

double Value::number() const {
    if (const auto* real = std::get_if<double>(&m_value))
        return *real;
    if (const auto* flag = std::get_if<bool>(&m_value))
        return *flag ? 1 : 0;
    if (kind() != Kind::Int)
        mismatch("a number");
    return static_cast<double>(std::get<Index>(m_value));
}

const std::string& Value::string() const {
    if (!isString())
        mismatch("a string");
    return node()->text;
}

const List& Value::elements() const {
    if (isSequence())
        return node()->elements;
    if (kind() != Kind::Object || className() != "torch.Size" || node()->call->arguments.elements().size() != 1)
        mismatch("a list");
    return node()->call->arguments.elements().front().elements();
}

const Items& Value::items() const {
    if (!isMapping())
        mismatch("a dict");
    return node()->items;
}

const TensorView& Value::tensor() const {
    if (!isTensor())
        mismatch("a tensor");
    return *node()->call->tensor;
}

Shape Value::shape() const {
    constexpr std::size_t mostAxes = 64; // PyTorch's own limit
    if (elements().size() > mostAxes)
        refuse("a shape has {} axes, over the limit of {}", elements().size(), mostAxes);
    Shape shape;
    shape.reserve(elements().size());
    for (const Value& size : elements())
        shape.push_back(size.integer());
    return shape;
}

std::string Value::className() const {
    if (kind() == Kind::Object || kind() == Kind::Tensor) {
        const Value& callable = node()->call->callable;
        return callable.kind() == Kind::Global ? callable.className() : "an object";
    }
    std::string name = kind() == Kind::Global ? node()->text : "";
    std::ranges::replace(name, '\n', '.');
    return name;
}

const Value* Value::find(std::string_view key) const {
    if (!node())
        return nullptr;
    for (auto item = node()->items.rbegin(); item != node()->items.rend(); ++item)
        if (isKey(item->first, key))
            return &item->second;
    const Value& attributes = attributesOf(*node());
    return attributes.kind() == Kind::Dict ? attributes.find(key) : nullptr;
}

const Value& Value::operator[](std::string_view key) const {
    const Value* found = find(key);
    return found ? *found : none;
}

const Value& Value::at(std::string_view key) const {
    const Value* found = find(key);
    if (!found)
        refuse("the key '{}' is missing", key);
    return *found;
}

Value Value::with(std::string_view key, Value value) const {
    if (!isMapping() && !(kind() == Kind::Object && node()->call->state))
        mismatch("a dict or an object with attributes");
    Value copy = shallowCopy(*node());
    Node& node = *copy.node();
    if (!isMapping()) {
        node.call->state = node.call->state->with(key, std::move(value));
        return copy;
    }
    const auto item =
        std::find_if(node.items.rbegin(), node.items.rend(), [&](const auto& i) { return isKey(i.first, key); });
    if (item == node.items.rend())
        node.items.emplace_back(std::string(key), std::move(value));
    else
        item->second = std::move(value);
    return copy;
}

Value Value::without(const std::vector<std::string_view>& keys) const {
    if (!isMapping())
        mismatch("a dict");
    Value copy = shallowCopy(*node());
    std::erase_if(copy.node()->items, [&](const auto& item) {
        return item.first.isString() && std::ranges::find(keys, item.first.string()) != keys.end();
    });
    return copy;
}

bool TensorView::contiguous() const {
    Index expected = 1;
    for (std::size_t axis = shape.size(); axis-- > 0; expected *= shape[axis])
        if (shape[axis] != 1 && strides[axis] != expected)
            return elementsOf(shape) == 0;
    return true;
}

std::string contentOf(const Storage& storage) {
    if (storage.literal || storage.bytes == 0)
        return storage.literal.value_or("");
    return storage.file->open()->readString(storage.offset, storage.bytes);
}

std::optional<double> scalarOf(const Value& value) {
    if (value.isNumber())
        return value.number();
    if (!value.isTensor() || elementsOf(value.tensor().shape) != 1 || !canConvert(value.tensor().dtype, DType::F64))
        return std::nullopt;
    const TensorView& view = value.tensor();
    const Index width = bytesOf(view.dtype, 1);
    const Storage& storage = *view.storage;
    const std::string bytes = storage.literal
                                  ? storage.literal->substr(view.offset * width, width)
                                  : storage.file->open()->readString(storage.offset + view.offset * width, width);
    alignas(8) std::byte stored[8] = {};
    std::ranges::copy(std::as_bytes(std::span(bytes)), stored);
    double number = 0;
    convertElements(view.dtype, stored, DType::F64, reinterpret_cast<std::byte*>(&number), 1);
    return number;
}

Json describe(const Value& value, Index budget) {
    return Describer(budget)(value);
}

} // namespace shardscope::py
