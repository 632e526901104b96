// An NVRTC whose "machine code" is its options. The emulation compiles from them at loading.
#include <cstring>
#include <string>

constexpr int kSuccess = 0;

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = *minor = 0;
  return kSuccess;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return kSuccess;
}

int nvrtcGetSupportedArchs(int* architectures) {
  architectures[0] = 80;
  return kSuccess;
}

const char* nvrtcGetErrorString(int) { return "virtual failure"; }

int nvrtcCreateProgram(std::string** program) {
  *program = new std::string;
  return kSuccess;
}

int nvrtcDestroyProgram(std::string** program) {
  delete *program;
  return kSuccess;
}

int nvrtcCompileProgram(std::string* program, int count, const char** options) {
  for (int i = 0; i < count; ++i) program->append(options[i]).append(" ");
  return kSuccess;
}

int nvrtcGetCUBINSize(std::string* program, size_t* size) {
  *size = program->size() + 1;
  return kSuccess;
}

int nvrtcGetCUBIN(std::string* program, char* code) {
  std::strcpy(code, program->c_str());
  return kSuccess;
}
}
