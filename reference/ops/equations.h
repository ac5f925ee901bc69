// The parts that several tensors' equations share, as the text that reports show: see Tensors::is.
#pragma once

#include <string>

#include "core/model/operations.h"

namespace firstdiff::reference::text {

// "W_q · x + b"
std::string product(std::string_view name, const Linear& linear, std::string_view x = "$0");

// "w ⊙ x / √(mean(x²) + 1e-05)", for rows of `width` channels
std::string norm(const Norm& norm, int64_t width, std::string_view x = "$0");

// RoPE, on each head's channels from `first` on.
std::string rotation(const Rope& rope, std::string_view x = "$0", int first = 0);

std::string activated(Activation function, std::string_view x);  // "SiLU(x)"
std::string times(double factor, std::string_view x);            // x alone if the factor is 1
std::string capped(double softcap, std::string_view x);          // x alone if there is no softcap
std::string head_of(const HeadMap& map);                         // the shared head that head n reads

// The attention of the queries $0 over the caches $1 and $2. `more` goes after the other conditions.
std::string attention(double scale, double softcap, const ScoreGrowth& growth, const HeadMap& map,
                      std::string_view more = "");

}  // namespace firstdiff::reference::text
