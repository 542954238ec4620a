// Typecheck checks the types of packages and their tests, for the present GOOS and
// GOARCH. It reads source and compiles nothing, so it takes seconds where go vet
// takes minutes on a platform that is not in the build cache.
//
//	typecheck [-tags TAGS] PACKAGES...
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

func main() {
	if err := check(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// listed is part of what go list prints.
type listed struct {
	ImportPath, Dir string
	GoFiles         []string
	ImportMap       map[string]string
	DepOnly         bool
}

func check(args []string) error {
	list := exec.Command("go", append([]string{"list", "-deps", "-test", "-json=ImportPath,Dir,GoFiles,ImportMap,DepOnly"}, args...)...)
	list.Env, list.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	text, err := list.Output()
	if err != nil {
		return fmt.Errorf("go list: %w", err)
	}
	files, checked := token.NewFileSet(), map[string]*types.Package{"unsafe": types.Unsafe}
	for dec := json.NewDecoder(bytes.NewReader(text)); dec.More(); { // imports come first
		var p listed
		if err := dec.Decode(&p); err != nil {
			return fmt.Errorf("go list: %w", err)
		}
		if p.ImportPath == "unsafe" {
			continue
		}
		if checked[p.ImportPath], err = p.check(files, checked); err != nil {
			return err
		}
	}
	return nil
}

func (p listed) check(files *token.FileSet, checked map[string]*types.Package) (*types.Package, error) {
	var syntax []*ast.File
	for _, name := range p.GoFiles {
		if !filepath.IsAbs(name) {
			name = filepath.Join(p.Dir, name)
		}
		file, err := parser.ParseFile(files, name, nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		syntax = append(syntax, file)
	}
	var faults []error
	config := types.Config{
		IgnoreFuncBodies: p.DepOnly,
		Sizes:            types.SizesFor("gc", build.Default.GOARCH),
		Importer:         importer{p.ImportMap, checked},
		Error:            func(err error) { faults = append(faults, err) },
	}
	path, _, _ := strings.Cut(p.ImportPath, " ") // a test's variant has a suffix
	result, _ := config.Check(path, files, syntax, nil)
	return result, errors.Join(faults...)
}

type importer struct {
	renamed map[string]string
	checked map[string]*types.Package
}

func (i importer) Import(path string) (*types.Package, error) {
	if name, ok := i.renamed[path]; ok {
		path = name
	}
	if p := i.checked[path]; p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("go list did not name %s", path)
}
