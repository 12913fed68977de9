// The one reader of tuning files. Keys that it does not know are ignored, so that a version of the
// format can gain notes; whatever changes the meaning of an entry takes a new version.
#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "core/tuning.h"

namespace merganser::tuning {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kFormat = "merganser-tuning";
constexpr int kVersion = 1;

// A place in a file, for errors to name.
class Place {
 public:
  explicit Place(std::string_view name) : name_(name) {}

  [[nodiscard]] Place within(const auto&... part) const {
    return Place(concat(name_, ": ", part...));
  }

  [[noreturn]] void fail(const auto&... complaint) const {
    throw InvalidArgument(concat(name_, ": ", complaint...));
  }

  void expect(bool holds, std::string_view what, const Json& got) const {
    if (!holds)
      fail("expected ", what, ", got ",
           got.is_structured() ? concat("an ", got.type_name()) : got.dump());
  }

  [[nodiscard]] const Json& member(const Json& object, const std::string& key) const {
    if (!object.contains(key)) fail("it has no \"", key, "\"");
    return object[key];
  }

  [[nodiscard]] std::string text(const Json& object, const std::string& key) const {
    const Json& value = member(object, key);
    within('"', key, '"').expect(value.is_string(), "a string", value);
    return value.get<std::string>();
  }

  [[nodiscard]] std::optional<double> time(const Json& object, const std::string& key) const {
    if (!object.contains(key) || object[key].is_null()) return {};
    within('"', key, '"').expect(object[key].is_number(), "a number", object[key]);
    return object[key].get<double>();
  }

 private:
  std::string name_;
};

Entry entry_in(const Json& object, const Place& place) {
  place.expect(object.is_object(), "an object", object);
  Entry entry{.card = place.text(object, "card"),
              .op = place.text(object, "operator"),
              .shape = place.text(object, "shape"),
              .choice = {},
              .microseconds = place.time(object, "microseconds"),
              .untuned_microseconds = place.time(object, "untuned_microseconds")};
  const Json& choice = place.member(object, "choice");
  const Place in_choice = place.within("\"choice\"");
  in_choice.expect(choice.is_object(), "an object", choice);
  for (const auto& item : choice.items())
    entry.choice[item.key()] = in_choice.text(choice, item.key());
  return entry;
}

Json document_in(auto& input, const Place& file) {
  try {
    return Json::parse(input);
  } catch (const Json::exception& error) {
    // It starts with the library's own code, and quotes bytes that may be no text.
    std::string cause = error.what();
    cause.erase(0, cause.find(' ') + 1);
    std::ranges::replace_if(cause, [](unsigned char c) { return c >= 0x80; }, '?');
    file.fail("damaged, or not JSON in UTF-8: ", cause);
  }
}

std::vector<Entry> entries_in(const Json& document, const Place& file) {
  if (!document.contains("format") || document["format"] != kFormat)
    file.fail("not a tuning file: it has no \"format\": \"", kFormat, "\"");
  const Json& version = file.member(document, "version");
  file.within("\"version\"").expect(version.is_number(), "a number", version);
  if (version != kVersion) {
    file.fail("unknown version ", version, " of the tuning format: Merganser ",
              build_info().version, " reads version ", kVersion, ". Tune again, or upgrade");
  }
  const Json& listed = file.member(document, "entries");
  file.within("\"entries\"").expect(listed.is_array(), "an array", listed);
  std::vector<Entry> entries;
  for (const Json& object : listed)
    entries.push_back(entry_in(object, file.within("entry ", entries.size() + 1)));
  return entries;
}

}  // namespace

std::vector<Entry> parse(std::string_view text, std::string_view source) {
  const Place place(source);
  return entries_in(document_in(text, place), place);
}

std::vector<Entry> read_file(const std::string& path) {
  const Place file(path);
  std::ifstream stream(path, std::ios::binary);
  if (!stream) file.fail("cannot be read: ", std::generic_category().message(errno));
  if (std::filesystem::is_directory(path)) file.fail("expected a file, got a folder");
  return entries_in(document_in(stream, file), file);
}

}  // namespace merganser::tuning
