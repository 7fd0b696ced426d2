// Checking a call: the C++ side of spec/constraints.py.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "schema/scope.h"

namespace moespec {

enum class Checks { kAll, kOfData };

// The first constraint that the call is known to break, as "Experts.C4: <rule>; <offending values>".
std::optional<std::string> first_violation(const Scope& scope, Checks checks = Checks::kAll);

// "Experts.C4: <rule>; ", for an operator on several ranks, of the constraint that they agree.
std::string rule_for_ranks(const Schema& schema);

// What that constraint wants equal on every rank, a line "<name> is <value>" each.
std::string shared_facts(const Scope& scope);

}  // namespace moespec
