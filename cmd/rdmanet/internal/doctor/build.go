package doctor

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// Version gives the module's version and how the program was built.
func Version() string {
	version, options := "(devel)", ""
	if info, ok := debug.ReadBuildInfo(); ok {
		if info.Main.Version != "" {
			version = info.Main.Version
		}
		for _, s := range info.Settings {
			if s.Key == "CGO_ENABLED" || s.Key == "-tags" {
				options += " " + s.Key + "=" + s.Value
			}
		}
	}
	return fmt.Sprintf("%s %s %s/%s%s", version, runtime.Version(), runtime.GOOS, runtime.GOARCH, options)
}

func (f *facts) supported() bool { return !errors.Is(f.verbs, verbs.ErrUnsupported) }
func (f *facts) static() bool    { return errors.Is(f.verbs, verbs.ErrStaticBuild) }

func (f *facts) checkBuild(r *Report) {
	switch {
	case !f.supported():
		r.add(Finding{
			Check: Build, Status: f.gravity(), Code: reason.Unsupported,
			Detail: Version() + ": " + reason.Unsupported.Remedy(),
			Fix:    "GOOS=linux GOARCH=amd64 go build -tags rdmanet_dlopen ./cmd/rdmanet  # and run it on such a host",
		})
	case f.static():
		r.add(Finding{
			Check: Build, Status: f.gravity(), Code: reason.StaticBuild,
			Detail: Version() + ": a static build, which has no RDMA",
			Fix:    "go build -tags rdmanet_dlopen ./cmd/rdmanet  # or with CGO_ENABLED=1; the same goes for a service",
		})
	default:
		r.ok(Build, "", Version())
	}
}
