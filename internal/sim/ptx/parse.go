package ptx

import (
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Module is a decoded PTX text. It is safe for concurrent use.
type Module struct {
	Arch    int // from .target: 90 for sm_90
	kernels map[string]*Kernel
}

// Kernel returns the entry with that name, or nil.
func (m *Module) Kernel(name string) *Kernel { return m.kernels[name] }

// Names lists the module's kernels in order.
func (m *Module) Names() []string { return slices.Sorted(maps.Keys(m.kernels)) }

// Param is the place of one parameter in [Launch.Params].
type Param struct{ Offset, Size int }

// Kernel is one entry of a module.
type Kernel struct {
	Name        string
	Params      []Param
	ParamBytes  int
	SharedBytes int
	MaxThreads  int

	code       []instr
	predicates int
	slots      int     // rows of registers that a warp needs
	unwritten  []int32 // the slots that some path reads before writing
	declared   []bool  // for each shared address, whether a variable covers it
	cellShift  uint    // log2 of the narrowest access that may be to shared memory
	spare      chan *grid
}

// A scope is a pair of braces: inline assembly declares its own registers and labels in one.
type scope struct {
	outer  *scope
	types  map[string]string  // register name -> type
	ranges map[string]regs    // "%r" -> the type and count of %r<count>
	used   map[string]operand // the registers met so far
	labels map[string]int32
}

type regs struct {
	typ   string
	count int
}

func newScope(outer *scope) *scope {
	return &scope{outer, map[string]string{}, map[string]regs{}, map[string]operand{}, map[string]int32{}}
}

type variable struct {
	name        string
	size, align int
}

// A jump is a branch whose label may lie ahead.
type jump struct {
	from  int
	label string
	scope *scope
}

type parser struct {
	cursor
	moduleShared map[string]variable // laid out in each kernel that uses them
	constants    map[uint64]*row

	kernel    *Kernel
	scope     *scope
	symbols   map[string]uint64 // addresses of parameters and shared variables
	registers int
	jumps     []jump
}

// Parse decodes every kernel of a PTX text. It refuses whatever it could not run exactly.
func Parse(text string) (*Module, error) {
	p := &parser{cursor: cursor{tokens: scan(text)}, moduleShared: map[string]variable{}, constants: map[uint64]*row{}}
	m := &Module{kernels: map[string]*Kernel{}}
	for p.more() {
		switch word := p.next(); word {
		case ".version":
			p.next()
		case ".target":
			m.Arch, _ = strconv.Atoi(strings.TrimRight(strings.TrimPrefix(p.next(), "sm_"), "af"))
		case ".address_size":
			p.expect("64")
		case ".visible", ".weak":
		case ".shared":
			v := p.variable()
			p.expect(";")
			p.moduleShared[v.name] = v
		case ".entry":
			k := p.entry()
			m.kernels[k.Name] = k
		default:
			p.failf("%s is not supported at module level: only kernels and static shared memory are", word)
		}
	}
	if m.Arch == 0 {
		p.failf("the text has no .target sm_NN")
	}
	if p.err != nil {
		return nil, p.err
	}
	return m, nil
}

// variable reads "[.align N] .type name[N]".
func (p *parser) variable() variable {
	v := variable{}
	for strings.HasPrefix(p.peek(), ".") {
		switch word := p.next(); {
		case word == ".align":
			v.align = p.count()
		case word == ".ptr" || word == ".global":
		case typeBits[word[1:]] >= 8:
			v.size = typeBits[word[1:]] / 8
		default:
			p.failf("unknown attribute %s", word)
		}
	}
	if v.size == 0 {
		p.failf("the variable has no type")
	}
	v.name, v.align = p.next(), max(v.align, v.size, 1)
	if p.accept("[") {
		v.size *= p.count()
		p.expect("]")
	}
	return v
}

func (p *parser) entry() *Kernel {
	k := &Kernel{
		Name:       p.next(),
		MaxThreads: maxThreads,
		predicates: firstPredicate,
		cellShift:  3,
		spare:      make(chan *grid, spareGrids),
	}
	p.kernel, p.symbols, p.registers, p.jumps = k, map[string]uint64{}, 0, nil
	p.expect("(")
	for p.accept(".param") {
		v := p.variable()
		offset := roundUp(k.ParamBytes, v.align)
		k.Params, k.ParamBytes = append(k.Params, Param{offset, v.size}), offset+v.size
		p.symbols[v.name] = uint64(offset)
		p.accept(",")
	}
	p.expect(")")
	p.limits()
	p.body()
	k.code = append(k.code, instr{flow: flowExit, guard: always, line: p.line, name: "ret"})
	p.link()
	if p.err == nil {
		k.assignSlots(p.registers)
	}
	return k
}

func (p *parser) limits() {
	for strings.HasPrefix(p.peek(), ".") {
		switch word := p.next(); word {
		case ".maxntid":
			threads := p.count()
			for p.accept(",") {
				threads *= p.count()
			}
			p.kernel.MaxThreads = min(threads, maxThreads)
		case ".minnctapersm", ".maxnreg":
			p.count()
		default:
			p.failf("unknown directive %s", word)
		}
	}
}

func (p *parser) body() {
	p.expect("{")
	for p.scope = newScope(nil); p.scope != nil && p.err == nil; {
		switch word := p.next(); {
		case word == "{":
			p.scope = newScope(p.scope)
		case word == "}":
			p.scope = p.scope.outer
		case word == ";":
		case word == ".reg" || strings.HasPrefix(word, ".reg."):
			p.declare(strings.TrimPrefix(word, ".reg"))
		case word == ".shared":
			p.place(p.variable())
		case word == ".pragma":
			p.next()
		case word == ".local":
			p.failf("kernel %s uses local memory: index arrays by constants, or unroll the loop", p.kernel.Name)
		case strings.HasPrefix(word, "."):
			p.failf("unknown directive %s", word)
		case p.accept(":"):
			p.scope.labels[word] = int32(len(p.kernel.code))
		default:
			p.instruction(word)
		}
	}
}

// declare reads the rest of ".reg .type a, b<N>;".
func (p *parser) declare(typ string) {
	if typ == "" {
		typ = p.next()
	}
	if typ = strings.TrimPrefix(typ, "."); typeBits[typ] == 0 {
		p.failf("unknown register type .%s", typ)
	}
	for more := true; more; more = p.accept(",") {
		if name := p.next(); p.accept("<") {
			p.scope.ranges[name] = regs{typ, p.count()}
			p.expect(">")
		} else {
			p.scope.types[name] = typ
		}
	}
}

// place gives a shared variable an address, with a gap before it so that an overrun hits no neighbour.
func (p *parser) place(v variable) {
	const gap = 128
	k := p.kernel
	if k.SharedBytes += v.size; k.SharedBytes > maxSharedBytes {
		p.failf("kernel %s has %d bytes of static shared memory; the most is %d", k.Name, k.SharedBytes, maxSharedBytes)
		return
	}
	start := roundUp(len(k.declared)+gap, v.align)
	k.declared = append(k.declared, make([]bool, start-len(k.declared))...)
	k.declared = append(k.declared, slices.Repeat([]bool{true}, v.size)...)
	p.symbols[v.name] = uint64(start)
}

func (p *parser) symbol(name string) (uint64, bool) {
	address, ok := p.symbols[name]
	if v, shared := p.moduleShared[name]; shared && !ok {
		p.place(v)
		return p.symbols[name], true
	}
	return address, ok
}

func (p *parser) register(name string) (operand, bool) {
	prefix := strings.TrimRight(name, "0123456789")
	index, notNumbered := strconv.Atoi(name[len(prefix):])
	for s := p.scope; s != nil; s = s.outer {
		if o, ok := s.used[name]; ok {
			return o, true
		}
		typ := s.types[name]
		if r := s.ranges[prefix]; notNumbered == nil && index < r.count {
			typ = r.typ
		}
		if typ != "" {
			s.used[name] = p.fresh(typeBits[typ])
			return s.used[name], true
		}
	}
	return operand{}, false
}

// fresh numbers a new register; one of a single bit is a predicate.
func (p *parser) fresh(bits int) operand {
	kind, counter := isRegister, &p.registers
	if bits == 1 {
		kind, counter = isPredicate, &p.kernel.predicates
	}
	*counter++
	return operand{kind: kind, bits: uint8(bits), slot: int32(*counter - 1)}
}

func (p *parser) constant(value uint64) operand {
	if p.constants[value] == nil {
		p.constants[value] = new(row)
		p.constants[value].fill(value)
	}
	return operand{kind: isConstant, bits: 64, fixed: p.constants[value]}
}

func (p *parser) link() {
	for _, j := range p.jumps {
		in, found := &p.kernel.code[j.from], false
		for s := j.scope; s != nil && !found; s = s.outer {
			in.target, found = s.labels[j.label]
		}
		if !found {
			p.line = in.line
			p.failf("unknown label %s", j.label)
		}
	}
}

func roundUp(n, multiple int) int { return (n + multiple - 1) / multiple * multiple }
