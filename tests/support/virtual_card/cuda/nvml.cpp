// torch asks NVML for the other processes on a card when it words "out of memory". It finds none.
// Its count of cards needs nvmlInit too, and without that asks the runtime.
constexpr int kSuccess = 0, kNotSupported = 3;

extern "C" {

int nvmlInit_v2() { return kSuccess; }
int nvmlDeviceGetHandleByPciBusId_v2() { return kSuccess; }

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return kSuccess;
}

// torch only wants these to exist.
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2() { return kNotSupported; }
}
