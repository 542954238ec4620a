package gocmd

import (
	"regexp"
	"slices"
	"strings"
)

// commandLine is what the tool needs to know of go's arguments. It passes them on as they are.
type commandLine struct {
	chdir     []string // -C and its folder
	verb      string
	tags      *string
	versioned string // a package with @version
}

// withValue are the flags of build, install and run that may be followed by their value.
var withValue = strings.Fields("C o p asmflags buildmode compiler covermode coverpkg exec gccgoflags gcflags " +
	"installsuffix ldflags mod modfile overlay pgo pkgdir tags toolexec")

func parse(args []string) (line commandLine) {
	for i := 0; i < len(args); i++ {
		arg := args[i]
		if line.verb == "test" && slices.Contains([]string{"--", "-args", "--args"}, arg) {
			break
		}
		name, value, joined := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		if !strings.HasPrefix(arg, "-") {
			switch {
			case line.verb == "":
				line.verb = arg
			case line.verb != "test": // which has flags after its packages too
				if line.verb != "build" && strings.Contains(arg, "@") && !strings.HasSuffix(arg, ".go") {
					line.versioned = arg
				}
				return line
			}
			continue
		}
		if !joined && slices.Contains(withValue, name) && i+1 < len(args) {
			i++
			value = args[i]
		}
		switch name {
		case "C":
			line.chdir = []string{"-C", value}
		case "tags":
			line.tags = &value
		}
	}
	return line
}

// goflag is a word of GOFLAGS, which may be in quotes.
var goflag = regexp.MustCompile(`'[^']*'|"[^"]*"|\S+`)

// tagsWith returns the build tags. Those of the command line replace those of GOFLAGS.
func (line commandLine) tagsWith(goflags string) []string {
	tags := line.tags
	if tags == nil {
		flags := goflag.FindAllString(goflags, -1)
		for i, flag := range flags {
			flags[i] = strings.Trim(flag, `'"`)
		}
		tags = parse(flags).tags
	}
	if tags == nil {
		return nil
	}
	return strings.FieldsFunc(*tags, func(r rune) bool { return strings.ContainsRune(`, '"`, r) })
}
