package trial

import (
	"os"
	"path/filepath"
	"strings"
)

// Label says what carried a trial's data.
type Label string

// The labels.
const (
	TCP          Label = "tcp"
	Unix         Label = "unix"
	OneProcess   Label = "both ends in one process"
	SharedMemory Label = "shm"
	RDMA         Label = "rdma"
	SoftRoCE     Label = "emulated Soft-RoCE"
)

// DeviceLabel returns the label of figures from the named RDMA device.
func DeviceLabel(device string) Label {
	// A Soft-RoCE device can have any name, but it describes itself as rxe.
	description, _ := os.ReadFile(filepath.Join("/sys/class/infiniband", device, "node_desc"))
	if strings.HasPrefix(device, "rxe") || strings.HasPrefix(string(description), "rxe") {
		return SoftRoCE
	}
	return RDMA
}
