package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

var (
	rdmaLibrary = regexp.MustCompile(`(?m)/\S*/lib(ibverbs|rdmacm)\.so\S*$`)
	fedoraLike  = regexp.MustCompile(`(?m)^ID(_LIKE)?=.*(fedora|rhel)`)
)

// loaded returns the paths of the RDMA libraries in this process.
func (f *facts) loaded() []string {
	return slices.Compact(slices.Sorted(slices.Values(rdmaLibrary.FindAllString(readText(f.root, "proc/self/maps"), -1))))
}

// install returns the command that brings the libraries and the providers, even
// if their packages are installed and only files are missing.
func (f *facts) install() string {
	if fedoraLike.MatchString(readText(f.root, "etc/os-release")) {
		return "sudo dnf install libibverbs librdmacm"
	}
	return "sudo apt-get install --reinstall -o Dpkg::Options::=--force-confmiss libibverbs1 librdmacm1 ibverbs-providers"
}

func (f *facts) checkLibraries(r *Report) {
	switch {
	case f.static():
	case errors.Is(f.verbs, verbs.ErrNoLibrary):
		r.add(Finding{
			Check: Libraries, Status: f.gravity(), Code: reason.NoLibrary,
			Detail: strings.TrimPrefix(f.verbs.Error(), "verbs: "), Fix: f.install(),
		})
	case len(f.loaded()) == 0: // without /proc
		r.ok(Libraries, "", "libibverbs and librdmacm are loaded")
	default:
		r.ok(Libraries, "", strings.Join(f.loaded(), ", "))
	}
}

// providers lists those that have both their library and the file that makes
// libibverbs load it.
func (f *facts) providers() []string {
	dirs := []string{"usr/lib/*-linux-gnu", "usr/lib64", "usr/lib", "usr/local/lib"}
	for _, library := range f.loaded() {
		dirs = append(dirs, path.Dir(library)[1:])
	}
	var names []string
	entries, _ := fs.Glob(f.root, "etc/libibverbs.d/*")
	for _, entry := range entries {
		name, ok := strings.CutPrefix(readText(f.root, entry), "driver ")
		if ok && slices.ContainsFunc(dirs, func(dir string) bool {
			nested, _ := fs.Glob(f.root, dir+"/libibverbs/lib"+name+"-rdmav*.so")
			return len(nested) > 0
		}) {
			names = append(names, name)
		}
	}
	return names
}

// providerOf names the provider for each kernel driver of a device with reliable
// connections.
var providerOf = map[string]string{
	"mlx5_core": "mlx5", "mlx5_core.sf": "mlx5", "mlx4_core": "mlx4", "bnxt_en": "bnxt_re", "ice": "irdma", "qede": "qedr",
	"hns3": "hns", "erdma": "erdma", "hfi1": "hfi1verbs", "mana": "mana", "vmw_pvrdma": "vmw_pvrdma", "rxe": "rxe",
}

// checkProviders goes by files, unless libibverbs has shown that it knows better.
func (f *facts) checkProviders(r *Report) {
	installed, before := f.providers(), len(r.Findings)
	missing := Finding{Check: Providers, Status: f.gravity(), Code: reason.NoDevice, Fix: f.install()}
	for _, d := range f.devices {
		name, known := providerOf[d.driver]
		switch {
		case !d.meant():
		case f.works(d.name) || slices.ContainsFunc(f.bindings, func(b binding) bool { return b.device == d.name }):
			r.ok(Providers, d.name, "libibverbs opens the device")
		case known && slices.Contains(installed, name):
			r.ok(Providers, d.name, "the "+name+" provider is installed")
		case known:
			missing.Subject, missing.Detail = d.name, "the "+name+" provider is not installed"
			r.add(missing)
		}
	}
	switch {
	case len(r.Findings) > before:
	case len(installed) == 0:
		missing.Detail = "none is installed"
		r.add(missing)
	default:
		r.ok(Providers, "", fmt.Sprintf("%d installed", len(installed)))
	}
}
