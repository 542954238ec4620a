package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// Probe loads the libraries and checks that this process may open a device.
// It prints nothing. The error wraps [ErrUnsupported], [ErrStaticBuild],
// [ErrNoLibrary], [ErrNoDevice] or [ErrCredentials], or says why no device file
// opens, as with [fs.ErrPermission].
func Probe() error {
	if err := probeDevice(); err != nil {
		return err
	}
	return checkCredentials()
}

// probeDevice is [Probe] for what works on a locked thread whatever the credentials.
func probeDevice() error {
	if err := load(); err != nil {
		return err
	}
	return findDevice("/sys/class/infiniband", "/dev/infiniband")
}

// findDevice does without the libraries, some versions of which complain on
// standard error when they find nothing.
func findDevice(classDir, nodeDir string) error {
	if devices, _ := os.ReadDir(classDir); len(devices) == 0 {
		return fmt.Errorf("%w in %s", ErrNoDevice, classDir)
	}
	var failure error
	nodes, err := os.ReadDir(nodeDir)
	if errors.Is(err, fs.ErrPermission) {
		return err
	}
	for _, node := range nodes {
		if ok, _ := filepath.Match("uverbs*", node.Name()); !ok {
			continue
		}
		f, err := os.OpenFile(filepath.Join(nodeDir, node.Name()), os.O_RDWR, 0)
		if err == nil {
			return f.Close()
		}
		if !errors.Is(failure, fs.ErrPermission) {
			failure = err
		}
	}
	if failure != nil {
		return failure
	}
	return fmt.Errorf("%w in %s", ErrNoDevice, nodeDir)
}

// probeManager is probeDevice that also fails where librdmacm would wait seconds for
// its device file. If the kernel's module is not loaded, librdmacm may yet load it.
func probeManager() error {
	if err := probeDevice(); err != nil {
		return err
	}
	f, err := os.OpenFile("/dev/infiniband/rdma_cm", os.O_RDWR, 0)
	if err == nil {
		return f.Close()
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if _, unloaded := os.Stat("/sys/class/misc/rdma_cm"); unloaded == nil {
		return fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	return nil
}
