/* Turns preprocessed CUDA into C++. Every line keeps its number. */
#ifndef COVEY_SIMULATOR_TRANSLATE_H
#define COVEY_SIMULATOR_TRANSLATE_H

#include <string>

namespace simulator
{

std::string translate(std::string text);

/* Finishes the object file that the translation compiled to: all its `extern __shared__` arrays become one. */
void join_dynamic_shared(std::string &object);

} // namespace simulator

#endif
