#pragma once

// A trainer's folder with several models opens as its first one, which holds the others.

#include "engine/formats/locate.h"

namespace shardscope {

using ModelReader = std::function<Layout(Located, const OpenOptions&)>;

/// Reads all models of the folder, or the one that the path named. The first gets the errors of the others too.
Layout readSavedModels(const Located& located, const OpenOptions& options, const ModelReader& read);

/// Tells whether an output of this format has room for all models of the source's folder.
bool holdsOtherModels(const Layout& source, std::string_view format);

/// Says which of a folder's models a message is about.
std::string aboutModel(const Layout& model, const std::string& message);

} // namespace shardscope
