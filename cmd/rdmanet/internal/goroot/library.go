package goroot

import (
	"archive/zip"
	"bytes"
	"embed"
	"io/fs"
	"path"
	"regexp"
	"strings"

	"github.com/go-rdma/rdma"
)

// home is where the library lies in the standard library.
const home = "internal/rdmanet"

// added has the files that the standard library gains.
//
//go:embed _std
var added embed.FS

// puregoZip is the module that go.mod requires, with its licence, as `go mod download` gives it.
// A module cannot embed another's files, and the tool must work without a module cache.
//
//go:embed purego.zip
var puregoZip []byte

// tree is the text of files, by their path below GOROOT/src.
type tree map[string]string

// relocate rewrites the library's imports for its place below package net. A program that
// has netgo wants no C library, and so gets no RDMA.
var relocate = strings.NewReplacer(
	"\t\"net\"\n", "\t\""+home+"/net\"\n",
	"import \"net\"\n", "import \""+home+"/net\"\n",
	`"github.com/go-rdma/rdma/internal/`, `"`+home+`/`,
	`"github.com/go-rdma/rdma/`, `"`+home+`/`,
	`"github.com/ebitengine/purego`, `"`+home+`/purego`,
	`"golang.org/x/sys/unix"`, `"`+home+`/unix"`,
	"cgo || rdmanet_dlopen", "(cgo && !netgo) || rdmanet_dlopen",
)

// puregoSymbols have no package's prefix, so they would clash with a program's own purego.
var puregoSymbols = regexp.MustCompile(`\b(syscall15X?|callbackasm1?)\b`)

// unneeded are purego's files for other systems. Rewriting them would slow every build.
var unneeded = regexp.MustCompile(`^(examples|objc)/|_(386|arm|loong64|ppc64le|riscv64|s390x)\.`)

// Without cgo, purego's package fakecgo defines the runtime's hooks, which a program can have
// only once. The tag ownPurego leaves ours out. Only the linker finds the clash, and it names
// the two packages, so the name of ours is the remedy.
const (
	ownPurego = "rdmanet_ownpurego"
	fakecgo   = "internal/fakecgo"
	ourFake   = fakecgo + "/a-program-that-has-purego-needs-the-tag-" + ownPurego
)

func relocatePurego(name, text string) (string, string) {
	switch name {
	case "nocgo.go":
		text = strings.NewReplacer("//go:build ", "//go:build !"+ownPurego+" && ", fakecgo+`"`, ourFake+`"`).Replace(text)
	case "dlfcn_stubs.s": // it defines dlopen, and would clash too
		name = path.Join(fakecgo, name)
	}
	text = puregoSymbols.ReplaceAllString(relocate.Replace(text), "rdmanet_$1")
	return path.Join(home, "purego", strings.Replace(name, fakecgo, ourFake, 1)), text
}

// addLibrary adds what the tool carries.
func (t tree) addLibrary() error {
	archive, err := zip.NewReader(bytes.NewReader(puregoZip), int64(len(puregoZip)))
	if err != nil {
		return err
	}
	if err := eachSource(added, func(name, text string) {
		t[strings.TrimPrefix(name, "_std/")] = constrain(path.Base(name), text, targets)
	}); err != nil {
		return err
	}
	if err := eachSource(archive, func(name, text string) {
		_, versioned, _ := strings.Cut(name, "@")
		if _, name, _ = strings.Cut(versioned, "/"); !unneeded.MatchString(name) {
			name, text = relocatePurego(name, text)
			t[name] = text
		}
	}); err != nil {
		return err
	}
	return eachSource(rdma.Source, func(name, text string) {
		if name = strings.TrimPrefix(name, "internal/"); !strings.HasPrefix(name, "testkit/") {
			t[path.Join(home, name)] = relocate.Replace(text)
		}
	})
}

// eachSource leaves out tests. A checkout on Windows may have changed the line endings.
func eachSource(files fs.FS, f func(name, text string)) error {
	return fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || !isSource(name) || strings.HasSuffix(name, "_test.go") {
			return err
		}
		text, err := fs.ReadFile(files, name)
		f(name, strings.ReplaceAll(string(text), "\r\n", "\n"))
		return err
	})
}

func isSource(name string) bool {
	switch path.Ext(name) {
	case ".go", ".s", ".h", ".c", ".S", ".syso":
		return true
	}
	return false
}
