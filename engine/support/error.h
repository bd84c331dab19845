#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>

namespace shardscope {

/// A failure with a message for the user. The message says where: file, tensor, rank, expected and found.
class Error : public std::runtime_error {
public:
    enum class Kind {
        Input,     ///< Wrong usage or unreadable input gives exit status 2.
        Finding,   ///< Damage, a difference or a failure gives exit status 1.
        Cancelled, ///< A stop that the user asked for gives exit status 130.
    };

    Error(Kind kind, const std::string& message) : std::runtime_error(message), m_kind(kind) {}
    Kind kind() const { return m_kind; }
    int exitStatus() const { return m_kind == Kind::Input ? 2 : m_kind == Kind::Finding ? 1 : 130; }

private:
    Kind m_kind;
};

/// A store did not answer, or would not let us in. That says nothing about a checkpoint, so it is no Error, which a
/// reader would report as damage. It gives exit status 2.
class StorageFailure : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// Throws Error::Kind::Input.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
    throw Error(Error::Kind::Input, fmt::format(format, std::forward<Args>(args)...));
}

/// Throws Error::Kind::Finding.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
    throw Error(Error::Kind::Finding, fmt::format(format, std::forward<Args>(args)...));
}

} // namespace shardscope
