package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/go-rdma/rdma/internal/reason"
)

func tryOpen(path string) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return f.Close()
}

func (f *facts) checkPermissions(r *Report) {
	if !slices.ContainsFunc(f.devices, device.meant) {
		return
	}
	const dir, passOn = "/dev/infiniband/", "docker run --device /dev/infiniband IMAGE  # in Kubernetes, request the device from a device plugin"
	var opened []string
	try := func(subject, node, module string, loaded bool) {
		finding := Finding{Check: Permissions, Status: f.gravity(), Subject: subject, Code: reason.NoDevice}
		switch err := f.open(dir + node); {
		case node != "" && err == nil:
			opened = append(opened, dir+node)
			return
		case !loaded:
			finding.Detail, finding.Fix = "the kernel offers no device file without "+module, "sudo modprobe "+module
		case errors.Is(err, syscall.EACCES):
			finding.Code, finding.Detail, finding.Fix = reason.Permission, err.Error(), "sudo chmod a+rX "+dir+" && sudo chmod a+rw "+dir+node
		case errors.Is(err, fs.ErrPermission): // a cgroup refuses it
			finding.Code, finding.Detail, finding.Fix = reason.Permission, err.Error(), passOn
		default:
			finding.Detail, finding.Fix = err.Error(), passOn
		}
		r.add(finding)
	}
	for _, d := range f.devices {
		if d.meant() {
			try(d.name, d.node, "ib_uverbs", d.node != "")
		}
	}
	_, err := fs.Stat(f.root, "sys/class/misc/rdma_cm")
	try("rdma_cm", "rdma_cm", "rdma_ucm", err == nil)
	if len(opened) > 0 {
		r.ok(Permissions, "", fmt.Sprintf("user %d may open %s", os.Geteuid(), strings.Join(opened, ", ")))
	}
}
